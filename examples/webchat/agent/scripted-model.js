// Stands in for a model, so that the example needs no key. Delete this file once you have a real one.

import { generateId, simulateReadableStream } from "ai";
import { MockLanguageModelV4 } from "ai/test";

export const scriptedModel = new MockLanguageModelV4({
  async doStream({ prompt }) {
    scriptedModel.doStreamCalls.length = 0; // The mock would keep every prompt in memory.
    const chunks = respond(prompt);
    const finishReason = { unified: chunks[0].type === "tool-call" ? "tool-calls" : "stop" };
    chunks.push({ type: "finish", finishReason, usage: { inputTokens: {}, outputTokens: {} } });
    return { stream: simulateReadableStream({ chunks, chunkDelayInMs: 40 }) };
  },
});

function respond(prompt) {
  const { role, content } = prompt.at(-1);
  if (role === "tool") {
    const refunded = content[0].output.value?.refunded;
    return say(refunded ? `I have refunded ${refunded}.` : "I made no refund.");
  }
  const text = content.map((part) => part.text ?? `[Attached: ${part.filename}]`).join("\n");
  if (/refund/i.test(text)) {
    return [{ type: "tool-call", toolCallId: generateId(), toolName: "refund", input: '{"order":1042}' }];
  }
  const count = Number(/count to (\d{1,4})/i.exec(text)?.[1]);
  if (count) return say(Array.from({ length: count }, (_, at) => at + 1).join(" "));
  const number = prompt.filter((message) => message.role === "user").length;
  return say(`Message ${number} of this chat says: ${text.length > 500 ? `${text.slice(0, 500)}…` : text}`);
}

function say(text) {
  const deltas = text.match(/\s*\S+/g).map((delta) => ({ type: "text-delta", id: "text", delta }));
  return [{ type: "text-start", id: "text" }, ...deltas, { type: "text-end", id: "text" }];
}
