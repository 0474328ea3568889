// An ordinary AI SDK route. Its only caller is `relay worker --ai-sdk`, which posts the chat from the relay's log.

import { createHash, timingSafeEqual } from "node:crypto";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { convertToModelMessages, isStepCount, pipeUIMessageStreamToResponse, streamText, toUIMessageStream } from "ai";
import { forModel } from "./messages.js";
import { model } from "./model.js";
import { toolApproval, toolsFor } from "./tools.js";

const { ROUTE_PORT, ROUTE_SECRET } = process.env;
if (!ROUTE_PORT || !ROUTE_SECRET) throw new Error("Set ROUTE_PORT and ROUTE_SECRET.");

/** Without this check, anyone who can reach the route could name any user, and make up an approval. */
function isFromWorker(request) {
  const hash = (text) => createHash("sha256").update(text).digest();
  return timingSafeEqual(hash(request.headers.authorization ?? ""), hash(`Bearer ${ROUTE_SECRET}`));
}

/** An answer that was stopped, or that failed, never gets to `finish`. The page marks such an answer. */
function messageMetadata({ part }) {
  if (part.type === "start" || part.type === "finish") return { finished: part.type === "finish" };
}

async function answer(request, response) {
  if (!isFromWorker(request)) return response.writeHead(401).end();
  // The worker closes its request when a user presses Stop.
  const stopped = new AbortController();
  response.on("close", () => stopped.abort());

  const { messages } = await json(request);
  const tools = toolsFor(decodeURIComponent(request.headers["relay-subject"]));
  const { stream } = streamText({
    model,
    instructions: "You are the assistant of a small shop. Answer briefly, in plain text.",
    messages: await convertToModelMessages(messages.map(forModel), { tools }),
    tools,
    toolApproval,
    stopWhen: isStepCount(5),
    abortSignal: stopped.signal,
    onError: ({ error }) => console.error(`The model failed: ${error.message}`),
  });
  // A provider's own error may quote a key or an address, so users get a fixed sentence.
  const onError = () => "The assistant could not answer. Please try again.";
  await pipeUIMessageStreamToResponse({ response, stream: toUIMessageStream({ stream, tools, messageMetadata, onError }) });
}

createServer((request, response) =>
  answer(request, response).catch((error) => {
    console.error(`The route failed: ${error.message}`);
    response.destroy();
  }),
).listen(ROUTE_PORT, "127.0.0.1");
