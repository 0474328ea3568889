// The reducer: a conversation and an event in, the next conversation out. It changes neither.

import { announcedBy, attributed, blocksIn, childOf, isAsk, isCall, objectsIn, outcomeOf } from "./frames.js";
import { senderOf, stringOr, updateOf } from "./frames.js";
import { addAside, addChunk, message, putMessage, putTool, revise } from "./items.js";

const emptyConversation = Object.freeze({
  items: Object.freeze([]),
  plan: Object.freeze([]),
  pending: Object.freeze([]),
  calls: Object.freeze([]),
  info: Object.freeze({}),
  running: false,
  turn: null,
  stopReason: null,
  cursor: null,
});

const SPEAKERS = new Map([
  ["user_message", "user"],
  ["agent_message", "agent"],
  ["agent_thought", "thought"],
]);
const MAX_CALLS = 64;
const MAX_CHILDREN = 1000;
const TOOL_UPDATES = new Set(["tool_call", "tool_call_update", "tool_call_content_chunk"]);
const INFO_UPDATES = /^(available_commands|config_option|current_mode|session_info|usage)_update$/;

/** Where `reduce` goes on from after a page of `/turns`. */
function conversationOf({ turns, offset, plan = [], info = {} }) {
  const items = turns.flatMap((turn) => turn.items);
  const last = turns.at(-1);
  const running = last?.endedAt === null;
  return {
    ...emptyConversation,
    items,
    plan,
    info,
    pending: items.filter((item) => item.open).map((item) => item.request),
    running,
    turn: running ? last.turn : null,
    stopReason: last?.stopReason ?? null,
    cursor: String(offset),
  };
}

function reduce(conversation, event) {
  if (event.id === undefined) return conversation;
  return { ...conversation, ...changesBy(event, conversation), cursor: event.id };
}

function changesBy(event, conversation) {
  const { items } = conversation;
  const { type, id: key } = event;
  switch (type) {
    case "frame": {
      const { children = [] } = conversation;
      const frame = attributed(event.frame, children);
      return { ...changesByFrame({ ...event, frame }, conversation), ...changesByAnnouncement(frame, children) };
    }
    case "live":
      return changesByLive(event, conversation);
    case "gap":
      // The turn's ending may be among what is gone.
      return { items: [...items, { type, key, after: event.after, through: event.through }], turn: null };
    case "invalid":
      return { items: [...items, { type, key, reason: event.reason }] };
    case "reset":
      return conversation.children ? { ...emptyConversation, children: [] } : emptyConversation;
  }
}

function changesByAnnouncement(frame, children) {
  const child = announcedBy(updateOf(frame));
  const isNew = child !== null && child !== frame.params.sessionId && !children.includes(child);
  return isNew ? { children: [...children, child].slice(-MAX_CHILDREN) } : {};
}

function changesByFrame({ id: key, offset, frame, endsTurn }, conversation) {
  const { items, pending, running, turn, calls = [] } = conversation;
  const update = updateOf(frame);
  const outcome = outcomeOf(frame);
  const start = { running: true, turn: turn ?? offset, stopReason: null };
  const answer = !endsTurn && changesByAnswer(frame, { items, pending, calls });
  if (answer) return answer;
  // The relay says which frame ends a running turn. An outcome between turns is still shown, as in `/turns`,
  // and so is one in an event that did not come from `follow`.
  if (outcome && (endsTurn !== false || !running)) {
    if (!running && items.at(-1)?.type === "ending") return {};
    return {
      items: [...closeRequests(items, () => true), { type: "ending", key, turn, ...outcome }],
      pending: [],
      calls: calls.filter(({ method }) => method !== "session/prompt"),
      running: false,
      turn: null,
      stopReason: outcome.stopReason,
    };
  }
  const child = childOf(frame);
  if (update && child !== undefined) {
    const isTool = TOOL_UPDATES.has(update.sessionUpdate);
    return { items: isTool ? putTool(items, key, update, child) : addAside(items, { type: "update", key, update, child }) };
  }
  if (update?.sessionUpdate === "state_update") return update.state === "running" ? start : {};
  if (update) return changesByUpdate(key, update, conversation);
  if (frame.method === "_relay/revision" && !("id" in frame)) return { items: revise(items, frame.params, conversation, child) };
  if (frame.method === "session/prompt") {
    const isRevised = frame.params?._meta?.relay?.revised === true;
    const prompt = message(
      { type: "user", key, messageId: null, prompt: true, ...(isRevised && { revised: true }) },
      blocksIn(frame.params?.prompt),
    );
    const counts = !running || calls.some((call) => call.ownsTurn);
    return { ...start, items: [...items, prompt], calls: counts ? addCall(calls, frame, !running) : calls };
  }
  if (isAsk(frame)) return { items: [...items, request(key, frame)], pending: [...pending, frame] };
  return { calls: addCall(calls, frame, false) };
}

/** A response closes the client's open call with its id, or else the agent's request. Null if it closes neither. */
function changesByAnswer(frame, { items, pending, calls }) {
  if (frame.method !== undefined || frame.result?.stopReason !== undefined) return null;
  const sender = senderOf(frame);
  const answered = ({ id }) => id === frame.id;
  const call = calls.find((each) => answered(each) && !each.ownsTurn);
  if (call && sender !== "client") return { calls: calls.filter((each) => each !== call) };
  if (sender === "agent" || !pending.some(answered)) return null;
  return { items: closeRequests(items, answered, frame.result), pending: pending.filter((ask) => !answered(ask)) };
}

function addCall(calls, frame, ownsTurn) {
  const { id, method } = frame;
  if (!isCall(frame)) return calls;
  const all = [...calls.filter((call) => call.ownsTurn || call.id !== id), { id, method, ownsTurn }];
  return all.filter((call, place) => call.ownsTurn || place >= all.length - MAX_CALLS);
}

function changesByUpdate(key, update, conversation) {
  const { items, info } = conversation;
  const kind = update.sessionUpdate;
  const type = SPEAKERS.get(kind.replace(/_chunk$/, ""));
  if (type) {
    const grow = kind.endsWith("_chunk") ? addChunk : putMessage;
    const fields = { type, key, messageId: stringOr(update.messageId, null) };
    return { ...startByContent(conversation), items: grow(items, fields, update.content) };
  }
  if (TOOL_UPDATES.has(kind)) return { ...startByContent(conversation), items: putTool(items, key, update) };
  if (kind === "plan") return { plan: planOf(update) };
  if (kind === "plan_update" && update.plan?.type === "items") return { plan: planOf(update.plan) };
  if (kind === "plan_removed") return { plan: [] };
  if (INFO_UPDATES.test(kind)) return { info: { ...info, [kind]: { ...info[kind], ...update } } };
  return { items: [...items, { type: "update", key, update }] };
}

/** Content starts a turn, unless the last one was announced: then it is a straggler or a replay. */
function startByContent({ items, running }) {
  return running || items.findLast((item) => item.type === "ending")?.turn
    ? {}
    : { running: true, stopReason: null };
}

/** The relay knows what the frames cannot tell after a gap or a late start. */
function changesByLive({ id, running, pending }, conversation) {
  const among = (asks, ask) => asks.some((each) => each.id === ask.id);
  const unseen = pending.filter((ask) => !among(conversation.pending, ask));
  const items = [
    ...closeRequests(conversation.items, (ask) => !among(pending, ask)),
    ...unseen.map((ask, number) => request(`${id}.${number}`, ask)),
  ];
  return { items, pending, running, ...(running ? { stopReason: null } : { turn: null }) };
}

function planOf({ entries }) {
  return objectsIn(entries).map((entry) => ({
    ...entry,
    content: stringOr(entry.content, ""),
    status: stringOr(entry.status, "pending"),
  }));
}

function request(key, frame) {
  return { type: "request", key, request: frame, open: true, result: null };
}

function closeRequests(items, matches, result = null) {
  return items.map((item) => (item.open && matches(item.request) ? { ...item, open: false, result } : item));
}

export { conversationOf, emptyConversation, reduce };
