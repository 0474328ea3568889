// Draws the session's state around the prompt box: the plan, the branch, the queue and the context's use.

import { ignoreDoubleClicks } from "./click-guard.js";
import { asText, byId, element, joinWithDots, setChildren, setText } from "./dom.js";
import { withNothingInProgress } from "./path.js";

let shownPlan = null;
let shownQueue = null;

// When a queued prompt is removed, the next one's button moves under the pointer.
ignoreDoubleClicks(byId("queued"));

export function showPlan(entries, running) {
  if (entries === shownPlan?.entries && running === shownPlan.running) return;
  shownPlan = { entries, running };
  const plan = running ? entries : withNothingInProgress(entries);
  const node = byId("plan");
  const done = plan.filter((entry) => entry.status === "completed");
  const current = plan.find((entry) => entry.status === "in_progress");
  node.hidden = plan.length === 0;
  setChildren(node.querySelector("summary"), [
    element("span.name", {}, "Plan"),
    element("span.preview", {}, current?.content),
    element("span.progress", {}, `${done.length} of ${plan.length} done`),
  ]);
  setChildren(node.querySelector("ol"), plan.map(step));
}

function step({ content, status }) {
  const node = element(
    "li",
    {},
    element("span.mark", { role: "img", ariaLabel: status.replace("_", " ") }),
    content,
  );
  node.dataset.status = status;
  return node;
}

/** Says that another branch has the latest turn. `session` is its document and `canSend`, or null to say nothing. */
export function showOlderBranch(session, showLatest) {
  const node = byId("older-branch");
  node.hidden = !session;
  if (!session) return;
  let text = `This is an older branch.${session.canSend ? " What you send continues it." : ""}`;
  if (session.running) text = "The agent is working on another branch.";
  if (session.pending?.length) text = "The agent is waiting for an answer on another branch.";
  setText(node.firstElementChild, text);
  node.lastElementChild.onclick = showLatest;
}

/** Shows the prompts that wait for the running turn. `unqueue(id)` is missing for a user who may only read. */
export function showQueue(queued, unqueue) {
  const now = JSON.stringify([queued, Boolean(unqueue)]);
  if (now === shownQueue) return;
  shownQueue = now;
  const row = ({ id, text }) =>
    element(
      "li",
      {},
      element("span.name", {}, "Queued"),
      element("span.preview", {}, text),
      unqueue && element("button.quiet", { onclick: () => unqueue(id) }, "Remove"),
    );
  setChildren(byId("queued"), queued.map(row));
}

/** Shows a `usage_update`: how full the model's context is, and what the session has cost so far. */
export function showContextUsage({ used, size, cost } = {}) {
  const text = joinWithDots(
    [used, size].every(Number.isFinite) && size > 0 && `Context ${Math.round((100 * used) / size)}% full`,
    Number.isFinite(cost?.amount) && `${cost.amount.toFixed(2)} ${asText(cost.currency)}`,
  );
  setText(byId("context"), text);
}
