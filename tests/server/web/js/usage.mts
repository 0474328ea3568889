// Compiled against the packed client, and never run.

import { type Conversation, Relay, RelayError, emptyConversation, reduce } from "acp-relay-client";

const relay = new Relay("/relay", { token: async () => "token" });
const { sessionId } = await relay.createSession({ agent: "demo" });
const { turn } = await relay.prompt(sessionId, [{ type: "text", text: "Hi" }]);
let conversation: Conversation = emptyConversation;
try {
  for await (const event of relay.follow(sessionId, { after: conversation.cursor, until: "idle" })) {
    conversation = reduce(conversation, event);
    if (event.type === "connection" && event.state === "waiting") event.delay.toFixed();
    for (const item of conversation.items) if (item.type === "agent") item.text.trim();
    for (const { id } of conversation.pending) await relay.reply(sessionId, id, { action: "decline" });
  }
} catch (error) {
  if (error instanceof RelayError && error.code === "forbidden") await relay.cancel(sessionId, { turn });
}

// @ts-expect-error: there is no such stop
relay.follow(sessionId, { until: "later" });
// @ts-expect-error: only a message has text
conversation.items[0].text;
// @ts-expect-error: a conversation is not to be changed
conversation.running = true;
