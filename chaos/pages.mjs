// The official clients of the AI SDK and of AG-UI, with `resumingFetch`: `pages.mjs URL POOL SILENCE_MS`.
// pages.py sends a line of JSON for each visit to a chat, and gets one with what the page shows at its end.

import { createHmac } from "node:crypto";
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";
import { Chat } from "@ai-sdk/react";
import { DefaultChatTransport } from "ai";
import { resumingFetch } from "./client.mjs";

const [url, pool, silence] = process.argv.slice(2);
// A token outlasts the longest pause of a replica, since a refusal is final. Some streams outlast their token.
const TOKEN_SECONDS = 8;

/** Python's `time.monotonic`. */
const now = () => Number(process.hrtime.bigint()) / 1e9;

function tokenFor(session) {
  const claims = { scope: "read prompt", sessions: [session], exp: Date.now() / 1000 + TOKEN_SECONDS };
  const text = [{ alg: "HS256" }, claims].map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");
  return `${text}.${createHmac("sha256", process.env.RELAY_JWT_SECRET).update(text).digest("base64url")}`;
}

/** Notes in `facts` when the relay first answered with a stream, and how often the stream was resumed. */
function fetchFor(session, facts) {
  async function attempt(address, init) {
    init.headers.set("Authorization", `Bearer ${tokenFor(session)}`);
    const response = await fetch(address, init);
    if (response.status === 200) {
      facts.answered_at ??= now();
      facts.resumes += init.headers.has("Last-Event-ID");
    }
    return response;
  }
  return (address, init) => resumingFetch(address, init, { fetch: attempt, silence: Number(silence) });
}

/** The judge tells causes apart by the relay's code, which a `RelayError` keeps beside its message. */
const describe = (error) => (error.code ? `${error.code}: ${error.message}` : error.message);

async function useChat(session, prompt, fetch) {
  const chat = new Chat({ id: session, transport: new DefaultChatTransport({ api: `${url}/v1/ai-sdk/${pool}`, fetch }) });
  await (prompt ? chat.sendMessage({ text: prompt }) : chat.resumeStream());
  const { id = "", parts = [] } = chat.messages.findLast(({ role }) => role === "assistant") ?? {};
  return {
    prompt,
    turn: Number(id.replace("turn-", "")) || null,
    text: parts.map((part) => (part.type === "text" ? part.text : "")).join(""),
    error: (chat.error && describe(chat.error)) ?? (parts.some(({ type }) => type === "data-gap") ? "gap" : null),
    asks: parts.some(({ state }) => state === "approval-requested"),
  };
}

async function agUi(session, prompt, fetch) {
  const agent = new HttpAgent({ url: `${url}/v1/ag-ui/${pool}`, threadId: session, fetch });
  if (prompt) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: prompt });
  let error = null;
  const onRunErrorEvent = ({ event }) => void (error = describe(event));
  await agent.runAgent({}, { onRunErrorEvent }).catch((thrown) => (error = describe(thrown)));
  const asked = agent.messages.findLastIndex(({ role }) => role === "user");
  const answer = agent.messages.slice(asked + 1);
  // A thread that was loaded has a gap, or its turn's error, as an activity.
  const notices = answer.map(({ activityType }) => activityType);
  return {
    prompt: agent.messages[asked]?.content ?? null,
    turn: null,
    text: answer.map(({ role, content }) => (role === "assistant" && content) || "").join(""),
    error: ["gap", "error"].find((notice) => notices.includes(notice)) ?? error,
    asks: agent.pendingInterrupts.length > 0,
  };
}

console.error = () => {}; // The clients print each error that they also report.
for await (const line of createInterface({ input: process.stdin })) {
  const { number, client, session, prompt } = JSON.parse(line);
  const facts = { answered_at: null, resumes: 0 };
  const visit = { useChat, "AG-UI": agUi }[client](session, prompt, fetchFor(session, facts));
  visit.then((shown) => console.log(JSON.stringify({ number, ...shown, ...facts })));
}
process.exit();
