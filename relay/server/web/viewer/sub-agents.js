// Shows each sub-agent's work apart from its parent's: in one card for each turn in which it works.

import { asText, element, joinWithDots, setChildren, setText } from "./dom.js";

const STATUSES = new Map([
  ["running", ["in_progress", "Running"]],
  ["requires_action", ["in_progress", "Needs an answer"]],
  ["idle", ["completed", "Done"]],
  ["error", ["failed", "Failed"]],
  ["cancelled", ["unfinished", "Stopped"]],
  ["unfinished", ["unfinished", "Unfinished"]],
]);

const isAnnouncement = ({ update }) =>
  update?.sessionUpdate === "subagent_update" && typeof update.sessionId === "string";

/** Whether the item only describes a sub-agent, so that it has no view besides the head of that card. */
export const isAboutSubAgent = (item) =>
  isAnnouncement(item) || (item.child !== undefined && item.update?.sessionUpdate === "state_update");

/** At each redraw, call `begin`, then `place` for each item in order, and then `finish`. */
export class SubAgents {
  /** By the key of a card's first item. */
  #cards = new Map();
  #earlierCards;
  /** By sub-agent, its card in the present turn. */
  #inTurn = new Map();
  #titles = new Map();

  begin() {
    [this.#earlierCards, this.#cards] = [this.#cards, new Map()];
    this.#inTurn.clear();
    this.#titles.clear();
  }

  /** Returns what to add to the conversation: the item's `node`, a new card that holds it, or nothing. */
  place(item, node, over) {
    if (item.type === "ending" || item.prompt) this.#inTurn.clear();
    const child = isAnnouncement(item) ? item.update.sessionId : item.child;
    if (child === undefined) return node;
    const isNew = !this.#inTurn.has(child);
    if (isNew) {
      const view = this.#earlierCards.get(item.key)?.view ?? cardView();
      const card = { view, child, over, nodes: [] };
      this.#cards.set(item.key, card);
      this.#inTurn.set(child, card);
    }
    const card = this.#inTurn.get(child);
    if (node) card.nodes.push(node);
    else this.#describe(card, item);
    return isNew ? card.view.node : null;
  }

  finish() {
    const titleOf = (child) => this.#titles.get(child) ?? child;
    for (const card of this.#cards.values()) {
      const parent = card.parent !== undefined && `started by ${titleOf(card.parent)}`;
      card.view.update({ ...card, title: joinWithDots(titleOf(card.child), parent) });
    }
  }

  #describe(card, item) {
    if (!isAnnouncement(item)) return void (card.state = item.update);
    const { title, description, state } = item.update;
    if (title) this.#titles.set(card.child, asText(title));
    card.description = description ?? card.description;
    card.state = state ?? card.state;
    card.parent = item.child === card.child ? card.parent : item.child;
  }
}

function cardView() {
  const [name, status, about, failure] = ["span.title", "span.status", "p.hint", "p.problem"].map((tag) => element(tag));
  const summary = element("summary", {}, element("span.kind", {}, "sub-agent"), name, status);
  const inside = element("div.inside");
  const node = element("details.sub-agent", { open: true }, summary, inside);
  function update({ title, description, state, nodes, over }) {
    let now = STATUSES.has(state?.stopReason) ? state.stopReason : state?.state;
    if (over && (now === "running" || now === "requires_action")) now = "unfinished";
    const [tone, label] = STATUSES.get(now) ?? ["", ""];
    setText(name, title);
    setText(status, label);
    setText(about, asText(description));
    setText(failure, asText(state?.error?.message));
    summary.dataset.status = tone;
    setChildren(inside, [about, ...nodes, failure]);
  }
  return { node, update };
}
