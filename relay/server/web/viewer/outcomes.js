// Finds what has become of tool calls where their own frames do not say it: the user has rejected the call, or the
// call runs in a chat page, which sends the result with its next prompt or beside its answer to a request.

import { listOf } from "./dom.js";

/** Whether this block of a prompt carries a tool's result, and so is nothing that the user has said. */
export const isResult = (block) => typeof block?._meta?.toolResult === "object" && block._meta.toolResult !== null;

export const hasOnlyResults = ({ content }) => content.length > 0 && content.every(isResult);

/** Returns a map from a tool call's item to its `status`, and its `output` if the page has sent one. */
export function outcomesOf(items) {
  const outcomes = new Map();
  /** The latest call with each id, since agents reuse ids. */
  const calls = new Map();
  const nameOf = (id, child) => JSON.stringify([id, child]);
  let [inTurn, awaited] = [[], []];

  function addResult({ toolCallId, error }, output) {
    // AG-UI's clients know a call whose id was taken by that id and the call's key.
    const call = calls.get(nameOf(toolCallId)) ?? calls.get(nameOf(toolCallId?.replace?.(/~\d+$/, "")));
    if (!call || outcomes.get(call)?.status === "rejected") return;
    outcomes.set(call, error == null ? { status: "completed", output } : { status: "failed", output: output || error });
  }

  function addAnswer({ request: { params }, result }) {
    const { toolCall, subject, options, sessionId, _meta: meta } = params ?? {};
    const id = (toolCall ?? subject?.toolCall ?? subject)?.toolCallId;
    const call = calls.get(nameOf(id, meta?.relay?.child === true ? sessionId : undefined));
    const chosen = listOf(options).find(({ optionId }) => optionId === result.outcome?.optionId);
    // If the agent has run the tool all the same, the card must not hide that.
    const isRejected = ["reject_once", "reject_always"].includes(chosen?.kind) && call?.status !== "completed";
    if (call && isRejected) outcomes.set(call, { status: "rejected" });
    else if (chosen) outcomes.delete(call);
    for (const each of listOf(result._meta?.toolResults)) addResult(each, each.output);
  }

  for (const item of items) {
    if (item.type === "tool") {
      calls.set(nameOf(item.toolCallId, item.child), item);
      if (item.status === "pending" && item.child === undefined) inTurn.push(item);
    } else if (item.type === "request" && item.result) {
      addAnswer(item);
    } else if (item.type === "user") {
      for (const block of item.content.filter(isResult)) addResult(block._meta.toolResult, block.text);
      if (!hasOnlyResults(item)) awaited = [];
    } else if (item.type === "ending") {
      // An agent hands a call to the page by ending its turn normally while that call is pending.
      awaited = item.stopReason === "end_turn" ? awaited.concat(inTurn) : [];
      inTurn = [];
    }
  }
  for (const call of awaited) if (!outcomes.has(call)) outcomes.set(call, { status: "awaited" });
  return outcomes;
}
