// Frames to send.

export const update = (sessionUpdate, fields) => ({
  jsonrpc: "2.0",
  method: "session/update",
  params: { sessionId: "s", update: { sessionUpdate, ...fields } },
});
export const text = (text) => ({ type: "text", text });
export const chunk = (words, fields) => update("agent_message_chunk", { content: text(words), ...fields });
export const prompt = (words) => ({
  jsonrpc: "2.0",
  id: 1,
  method: "session/prompt",
  params: { prompt: [text(words)] },
});
export const ending = (stopReason = "end_turn") => ({ jsonrpc: "2.0", id: 1, result: { stopReason } });
export const ask = (id) => ({
  jsonrpc: "2.0",
  id,
  method: "session/request_permission",
  params: {
    toolCall: { toolCallId: "t" },
    options: [{ optionId: "allow", name: "Allow", kind: "allow_once" }],
  },
});
export const ALLOW = { outcome: { outcome: "selected", optionId: "allow" } };

/** Whole numbers below a bound, the same ones on each run. */
export function seeded(seed) {
  return (bound) => Math.floor(((seed = (seed * 48271) % 2147483647) / 2147483647) * bound);
}
