// Makes a view for each type of item in a conversation. Every view has a `node`.
//
// A view that can change has `update(item, over, outcome)`, where `over` says that the item's turn has ended,
// and `outcome` is what outcomes.js has found for a tool call.
// A view with buttons has `updateControls(context, item)`, which is called at every redraw.

import { ignoreDoubleClicks } from "./click-guard.js";
import { attachment, collapsed, isText, toolContent } from "./content.js";
import { asText, element, joinWithDots, listOf, pluralize, setChildren, setText } from "./dom.js";
import { feedbackView } from "./feedback.js";
import { Markdown } from "./markdown.js";
import { hasOnlyResults, isResult } from "./outcomes.js";
import { requestView } from "./requests.js";

const STATUSES = new Map([
  ["pending", "Waiting"],
  ["in_progress", "Running"],
  ["completed", "Done"],
  ["failed", "Failed"],
  ["rejected", "Rejected"],
  ["awaited", "Waiting for the page"],
  ["unfinished", "Unfinished"],
]);
const STOPS = new Map([
  ["cancelled", "Stopped"],
  ["max_tokens", "Stopped at the token limit"],
  ["max_turn_requests", "Stopped at the request limit"],
  ["refusal", "The agent refused to go on"],
]);
const FAILURES = new Map([
  ["worker_lost", "Worker lost"],
  ["no_worker", "No worker"],
  ["turn_timeout", "Out of time"],
  ["permission_timeout", "No answer"],
  ["restored", "Not run"],
]);

/**
 * `context` has the `path` that the item lies on. It has `actions`, `rate(turn, given)` and
 * `switchTo(sibling, fork)` as far as the user may use them.
 */
export function viewOf(item, context) {
  switch (item.type) {
    case "user": {
      const message = hasOnlyResults(item) ? resultsView(item) : userView();
      return context.path.turnOf(item) ? promptView(message) : message;
    }
    case "agent":
      return agentView();
    case "thought":
      return thoughtView();
    case "tool":
      return toolView();
    case "request":
      return requestView(item.request);
    case "ending":
      return endingView(item, context.path.endedBy(item).usage);
    case "gap":
      return { node: gap(item) };
    case "invalid":
      return { node: notice("warning", "An entry was no frame, and was skipped", item.reason) };
    default:
      return item.child === undefined ? { node: otherUpdate(item.update) } : childView(item.update);
  }
}

/** What a sub-agent says or thinks is drawn as its parent's would be. sub-agents.js puts it in a card. */
function childView({ sessionUpdate }) {
  const isThought = sessionUpdate.startsWith("agent_thought");
  if (!isThought && !sessionUpdate.startsWith("agent_message")) {
    const node = element("div");
    return { node, update: ({ update }) => setChildren(node, [otherUpdate(update)]) };
  }
  const view = isThought ? thoughtView() : agentView(element("div.said"));
  function update({ update: { content: given } }) {
    const content = listOf([given].flat());
    view.update({ content, text: content.filter(isText).map(({ text }) => text).join("\n\n") });
  }
  return { node: view.node, update };
}

function userView() {
  const node = element("article.user", { ariaLabel: "User" });
  const part = (block) => (isText(block) ? element("p", {}, block.text) : attachment(block));
  function update(item) {
    const parts = saidIn(item).content.map(part);
    const mark = item.revised && element("p.hint", {}, `The agent has ${parts.length ? "changed" : "removed"} this message.`);
    setChildren(node, mark ? [...parts, mark] : parts);
  }
  return { node, update };
}

/** A prompt without the results of tools that came with it. The cards of their calls show those. */
function saidIn(item) {
  if (!item.content.some(isResult)) return item;
  const content = item.content.filter((block) => !isResult(block));
  return { ...item, content, text: content.filter(isText).map(({ text }) => text).join("\n\n") };
}

/** A prompt that a page has sent by itself. It holds the results too, since their calls may not be loaded. */
function resultsView({ content }) {
  const results = content.filter((block) => block._meta.toolResult.toolCallId !== undefined);
  const node = results.length
    ? collapsed(`The page sent ${pluralize(results.length, "tool result")}`, results.map(({ text }) => asText(text)).join("\n"))
    : element("p.hint", {}, "The page asked the agent to go on.");
  node.classList.add("page-results");
  return { node };
}

function agentView(node = element("article.agent", { ariaLabel: "Agent" })) {
  const texts = [];
  const attachments = new WeakMap();
  function part(block, index) {
    if (isText(block)) return (texts[index] ??= new Markdown()).show(block.text);
    if (typeof block !== "object") return element("p", {}, asText(block));
    if (!attachments.has(block)) attachments.set(block, attachment(block));
    return attachments.get(block);
  }
  return { node, update: ({ content }) => setChildren(node, content.map(part)) };
}

/** An item that the user can expand. Its inside is drawn only while it is expanded. */
function collapsible(tag, summary, drawSummary, drawInside) {
  const inside = element("div.inside");
  const node = element(tag, {}, element("summary", {}, summary), inside);
  let item;
  const draw = () => node.open && setChildren(inside, drawInside(item));
  node.addEventListener("toggle", draw);
  function update(next, over) {
    drawSummary((item = next), over);
    draw();
  }
  return { node, update };
}

function thoughtView() {
  const preview = element("span.preview");
  const text = new Markdown();
  return collapsible(
    "details.thought",
    [element("span.name", {}, "Thinking"), preview],
    (item) => (preview.textContent = item.text.slice(0, 200)),
    (item) => [text.show(item.text), ...item.content.filter((block) => !isText(block)).map(attachment)],
  );
}

function toolView() {
  const [kind, title, status] = ["span.kind", "span.title", "span.status"].map((tag) => element(tag));
  let [hadDiff, wasAskedAbout] = [false, false];
  function drawSummary(tool, over) {
    const state =
      over && (tool.status === "pending" || tool.status === "in_progress") ? "unfinished" : tool.status;
    kind.textContent = tool.kind === "other" ? "tool" : tool.kind;
    title.textContent = tool.title || tool.toolCallId;
    status.textContent = STATUSES.get(state) ?? state;
    view.node.dataset.status = state;
    if (!hadDiff && tool.content.some((part) => part.type === "diff")) [view.node.open, hadDiff] = [!wasAskedAbout, true];
  }
  function setAskedAbout(isAskedAbout) {
    if (hadDiff && isAskedAbout !== wasAskedAbout) view.node.open = !isAskedAbout;
    wasAskedAbout = isAskedAbout;
  }
  function drawInside(tool) {
    const parts = toolContent(tool);
    return parts.length ? parts : [element("p.hint", {}, "The agent gave no details.")];
  }
  const view = collapsible("details.tool", [kind, title, status], drawSummary, drawInside);
  function update(tool, over, outcome) {
    view.update({ ...tool, status: outcome?.status ?? tool.status, rawOutput: outcome?.output ?? tool.rawOutput }, over);
  }
  return { node: view.node, update, setAskedAbout };
}

/** The end of a turn, with the buttons to rate that turn. */
function endingView(item, usage) {
  const { buttons, notes, show } = feedbackView();
  const line = ending(item, usage);
  const parts = item.error ? [line, buttons] : [element("div.rule", {}, buttons, line)];
  function updateControls({ path, rate }, latest) {
    const { turn } = path.endedBy(latest);
    show(path.feedbackOn(turn), turn && rate && ((given) => rate(turn, given)));
  }
  return { node: element("div.turn-end", {}, parts, notes), updateControls };
}

function ending({ stopReason, error }, usage) {
  const stop = stopReason !== "end_turn" && (STOPS.get(stopReason) ?? `Stopped: ${stopReason}`);
  if (!error) return element("p.ending", {}, joinWithDots(stop, usageText(usage)));
  const reason =
    FAILURES.get(stopReason) ??
    (stopReason === "error" ? "The turn failed" : `The turn failed: ${stopReason}`);
  const errorId = error.data?.errorId;
  return notice(
    "danger",
    reason,
    joinWithDots(error.message + (typeof errorId === "string" ? ` (error id ${errorId})` : ""), usageText(usage)),
  );
}

function gap({ after, through }) {
  const range = after ? `after offset ${after}, up to ${through},` : `up to offset ${through}`;
  return notice(
    "warning",
    "Part of this session is missing",
    `The frames ${range} are no longer in the log.`,
  );
}

function otherUpdate(update) {
  const { sessionUpdate, severity, title, description } = update;
  if (sessionUpdate !== "notice") return collapsed(sessionUpdate, update);
  if (update._meta?.relay?.reason === "retried") return retryMark(update._meta.relay.attempt, title);
  return notice(
    severity === "error" ? "danger" : severity === "warning" ? "warning" : "plain",
    asText(title),
    asText(description),
  );
}

/** What the lost attempt had left unfinished is withdrawn, so only this mark shows that there was one. */
function retryMark(attempt, why) {
  const name = joinWithDots("Retried", Number.isInteger(attempt) && `attempt ${attempt}`);
  return element("p.retried", { role: "note" }, element("strong", {}, name), " ", element("span", {}, asText(why)));
}

function notice(tone, title, text) {
  return element(
    `div.notice.${tone}`,
    { role: "note" },
    element("strong", {}, title),
    element("p", {}, text),
  );
}

/** A prompt that starts a turn, with the buttons to edit it, to ask again and to switch between branches. */
function promptView(message) {
  const button = (ariaLabel, text = ariaLabel) => element("button.quiet", { ariaLabel }, text);
  const [back, forth] = [button("Previous branch", "‹"), button("Next branch", "›")];
  const [edit, regenerate] = [button("Edit"), button("Regenerate")];
  const place = element("span");
  const branches = element("span.branches", {}, back, place, forth);
  const tools = element("div.tools", {}, branches, edit, regenerate);
  ignoreDoubleClicks(tools);
  function updateControls({ path, actions, switchTo }, item) {
    const { turn, parent, siblings } = path.turnOf(item);
    const index = siblings.indexOf(turn);
    branches.hidden = siblings.length < 2 || !switchTo;
    setText(place, `${index + 1} of ${siblings.length}`);
    offer(back, siblings[index - 1]);
    offer(forth, siblings[index + 1]);
    function offer(arrow, sibling) {
      // While a turn runs, the page stays on that turn's branch.
      arrow.disabled = !sibling || path.conversation.running;
      arrow.onclick = () => switchTo(sibling, turn);
    }
    edit.hidden = regenerate.hidden = !actions || hasOnlyResults(item);
    regenerate.hidden ||= item.content.length === 0;
    edit.onclick = () => actions.edit(turn, parent, saidIn(item));
    regenerate.onclick = () => actions.regenerate(parent, item.content);
  }
  return { node: element("div.prompt", {}, message.node, tools), update: message.update, updateControls };
}

function usageText(usage) {
  const { inputTokens, outputTokens } = usage ?? {};
  if (![inputTokens, outputTokens].every(Number.isFinite)) return "";
  return `${formatNumber(inputTokens)} tokens in, ${formatNumber(outputTokens)} out`;
}

const formatNumber = (value) => value.toLocaleString("en");
