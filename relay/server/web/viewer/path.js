// A path is the branch of the conversation that is shown. It starts with the last turns, grows from the stream,
// and loads earlier turns on demand. Of a long path, only a window of items is drawn.

import { conversationOf, emptyConversation, reduce } from "../client.js";
import { relay } from "./access.js";
import { outcomesOf } from "./outcomes.js";

const TURNS_AT_A_TIME = 10;
const MOST_TURNS_IN_A_PAGE = 200;
// One turn can hold thousands of tool calls.
const ITEMS_AT_A_TIME = 300;
const ITEMS_BEFORE_ANCHOR = 100;
const NO_FEEDBACK = Object.freeze([]);

/** Loads the branch through the turn `leaf`, or else the latest. Its window starts around the turn `anchor`. */
export async function loadPath(sessionId, { leaf, anchor }, signal) {
  const lastTurnOnly = (query) => relay.turns(sessionId, { ...query, last: 1, signal });
  const page = await relay.turns(sessionId, { leaf, last: TURNS_AT_A_TIME, signal });
  const last = page.turns.at(-1);
  if (page.turns[1] && !last.endedAt && page.plan.some(({ status }) => status === "in_progress")) {
    // The plan may be that of a stopped turn, and not of the one that runs.
    if (!(await lastTurnOnly({ leaf })).plan.length) page.plan = withNothingInProgress(page.plan);
  }
  const isLatest = !leaf || !last?.endedAt || (await lastTurnOnly()).turns.at(-1)?.turn === last.turn;
  const path = new Path(sessionId, page, isLatest);
  if (anchor) await path.moveTo(anchor, signal);
  return [path, page];
}

class Path {
  #sessionId;
  #earlier = [];
  #next;
  /** The window, as indexes of items. It has no end while it reaches the newest item. */
  #start;
  #end = Infinity;
  /** Each turn's place in the tree, by the key of its first item. */
  #turns = new Map();
  /** Each ended turn's id and token usage, by the key of its ending. */
  #endings = new Map();
  #feedback = new Map();

  constructor(sessionId, page, isLatest) {
    this.#sessionId = sessionId;
    /** Whether the log's last turn is on this branch. Only then is what the stream sends a part of it. */
    this.isLatest = isLatest;
    this.conversation = conversationOf(page);
    this.lastTurn = page.turns.at(-1)?.turn ?? 0;
    this.#addPage(page);
    this.moveToEnd();
  }

  /** Applies an event of the stream. Returns false and changes nothing if a prompt may be on another branch. */
  apply(event) {
    const { method, params } = event.frame ?? {};
    if (method === "session/prompt" && (!this.isLatest || params?._meta?.relay?.parent !== undefined)) return false;
    if (this.isLatest) this.#grow(event);
    else this.conversation = { ...this.conversation, cursor: event.id ?? this.conversation.cursor };
    return true;
  }

  #grow(event) {
    const next = reduce(this.conversation, event);
    const starts = next.running && !this.conversation.running;
    if (starts && event.frame) {
      this.#turns.set(event.id, { turn: event.offset, parent: this.lastTurn, siblings: [event.offset] });
      this.lastTurn = event.offset;
    }
    if (event.frame && next.items.at(-1)?.type === "ending" && next.items.at(-1).key === event.id) {
      const turn = this.conversation.running ? this.lastTurn : null;
      this.#endings.set(event.id, { turn, usage: usageIn(event.frame) });
    }
    if (event.frame?.method === "_relay/revision") {
      this.#earlier = reduce({ ...emptyConversation, items: this.#earlier }, event).items;
    }
    // When a turn starts, the plan is still an earlier turn's.
    this.conversation = starts ? { ...next, plan: withNothingInProgress(next.plan) } : next;
  }

  /** Call this when the session is closed or gone: no turn runs any more, and no request is open. */
  markEnded() {
    this.apply({ type: "live", id: this.conversation.cursor, running: false, pending: [] });
  }

  get #items() {
    return this.#earlier.concat(this.conversation.items);
  }

  /** The items in the window, and every open request, wherever it is. */
  get itemsToDraw() {
    return this.#items.filter((item, index) => (index >= this.#start && index < this.#end) || item.open);
  }

  /** A call's result may lie outside the window, so this reads all of the items. */
  get outcomes() {
    return outcomesOf(this.#items);
  }

  itemsOf(turn) {
    return this.#items.slice(...this.#rangeOf(turn));
  }

  turnOf = (item) => (item.prompt ? this.#turns.get(item.key) : undefined);

  /** The `turn` that this item has ended, and its `usage`. */
  endedBy = (ending) => this.#endings.get(ending.key) ?? {};

  feedbackOn = (turn) => this.#feedback.get(turn) ?? NO_FEEDBACK;

  /** Records what a subject has said of a turn. Without `given`, the subject has taken its feedback back. */
  setFeedback(turn, subject, given) {
    const others = this.feedbackOn(turn).filter((each) => each.subject !== subject);
    this.#feedback.set(turn, given ? [...others, { subject, ...given }] : others);
  }

  /** Finds the nearest tool call with that id before the item, since agents reuse ids. The asker's own call wins. */
  toolBefore(item, toolCallId) {
    const items = this.#items;
    const calls = items.slice(0, items.indexOf(item)).filter((each) => toolCallId && each.toolCallId === toolCallId);
    const { sessionId, _meta: meta } = item.request.params ?? {};
    const child = meta?.relay?.child === true ? sessionId : undefined;
    return calls.findLast((each) => each.child === child) ?? (child === undefined ? calls.at(-1) : undefined);
  }

  get hasEarlier() {
    return this.#start > 0 || this.#next !== null;
  }

  get hasLater() {
    return this.#end !== Infinity;
  }

  async showEarlier(signal) {
    if (!this.#start) await this.#loadEarlier(TURNS_AT_A_TIME, signal);
    this.#start = Math.max(0, this.#start - ITEMS_AT_A_TIME);
  }

  showLater() {
    this.#endAt(this.#end + ITEMS_AT_A_TIME);
  }

  moveToEnd() {
    [this.#start, this.#end] = [Math.max(0, this.#items.length - ITEMS_AT_A_TIME), Infinity];
  }

  /** Loads back to a turn and a little further, and puts the window around that turn. */
  async moveTo(turn, signal) {
    const turnsBefore = () => [...this.#turns.values()].filter((each) => each.turn < turn).length;
    for (let count = 2 * TURNS_AT_A_TIME; this.#next !== null && turnsBefore() < TURNS_AT_A_TIME / 2; count *= 2) {
      await this.#loadEarlier(Math.min(count, MOST_TURNS_IN_A_PAGE), signal);
    }
    const [first, end] = this.#rangeOf(turn);
    this.#start = Math.max(0, first - ITEMS_BEFORE_ANCHOR);
    this.#endAt(Math.max(end, first + ITEMS_AT_A_TIME));
  }

  #endAt(index) {
    this.#end = index < this.#items.length ? index : Infinity;
  }

  /** A turn's id is the offset of its first frame, and an item's key is the offset of its own. */
  #rangeOf(turn) {
    const items = this.#items;
    const indexFrom = (start, matches) => {
      const found = items.findIndex((item, index) => index >= start && matches(item));
      return found < 0 ? items.length : found;
    };
    const first = indexFrom(0, ({ key }) => Number(key) >= turn);
    return [first, indexFrom(first, ({ type }) => type === "ending") + 1];
  }

  async #loadEarlier(count, signal) {
    const query = { last: count, before: this.#next, leaf: this.lastTurn, signal };
    const items = this.#addPage(await relay.turns(this.#sessionId, query));
    this.#earlier = items.concat(this.#earlier);
    [this.#start, this.#end] = [this.#start + items.length, this.#end + items.length];
  }

  /** Records what the page says of each turn besides its items, and returns those. */
  #addPage({ turns, next }) {
    this.#next = next;
    for (const { turn, parent, siblings, usage, feedback, items } of turns) {
      this.#turns.set(String(turn), { turn, parent, siblings });
      this.#endings.set(items.find((item) => item.type === "ending")?.key, { turn, usage });
      this.#feedback.set(turn, feedback);
    }
    return turns.flatMap((turn) => turn.items);
  }
}

/** Marks a plan's running steps as unfinished, for when its turn has ended. */
export const withNothingInProgress = (plan) =>
  plan.map((entry) => (entry.status === "in_progress" ? { ...entry, status: "unfinished" } : entry));

/** The token usage in a frame that ends a turn. */
const usageIn = ({ result, error, params }) => result?.usage ?? error?.data?.usage ?? params?.update?.usage;
