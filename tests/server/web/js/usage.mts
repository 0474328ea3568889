// Compiled against the packed client, and never run.

import { type Conversation, Relay, RelayError, conversationOf, emptyConversation, reduce } from "acp-relay-client";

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

const page = await relay.turns(sessionId, { last: 5 });
conversation = conversationOf(page);
const sent = await relay.prompt(sessionId, "Again", { parent: page.turns[0].parent, ifRunning: "queue" });
if (sent.turn === null) await relay.unqueue(sessionId, sent.queued);
await relay.updateSession(sessionId, { title: null, metadata: { pinned: true } });
for await (const event of relay.followSessions()) if (event.type === "session") event.session.title?.trim();
for await (const found of relay.searchSessions("tram")) found.match?.snippet.trim();
await relay.giveFeedback(sessionId, turn, page.turns[0].feedback[0].rating, { comment: "Good" });
(await relay.deleteSessions((await relay.copySession(sessionId, { closed: true })).sessionId)).toFixed();

// @ts-expect-error: a rating is 1 or -1
await relay.giveFeedback(sessionId, turn, 5);
// @ts-expect-error: there is no such stop
relay.follow(sessionId, { until: "later" });
// @ts-expect-error: only a message has text
conversation.items[0].text;
// @ts-expect-error: a conversation is not to be changed
conversation.running = true;
