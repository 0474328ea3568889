// The plain route in Node, with its stream wrapped by resumable-stream. The model is model.py's.
// Usage: node resumable_stream.mjs PORT FOLDER_WITH_NODE_MODULES, with REDIS_URL set.
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { json } from "node:stream/consumers";

const [port, packages] = process.argv.slice(2);
const { createResumableStreamContext } = createRequire(`${packages}/`)("resumable-stream");

const TOKENS_A_SECOND = 50;
const STAMP_EVERY = 11;
const LICENSE = readFileSync(new URL("../../LICENSE", import.meta.url), "utf8");
const TOKENS = LICENSE.trim().split(/\s+/).map((word) => ` ${word}`);

const event = (chunk) => `data: ${JSON.stringify(chunk)}\n\n`;
const stamp = () => `@${String((process.hrtime.bigint() / 100_000n) % 1_000_000n).padStart(6, "0")}`;

function answer(prompt) {
  const [count, first] = prompt.split(" ").map(Number);
  return new ReadableStream({
    async start(stream) {
      stream.enqueue(event({ type: "start" }) + event({ type: "text-start", id: "0" }));
      for (let number = 0; number < count; number++) {
        if (number) await new Promise((resolve) => setTimeout(resolve, 1000 / TOKENS_A_SECOND));
        const delta = TOKENS[first + number] + (number && number % STAMP_EVERY === 0 ? stamp() : "");
        stream.enqueue(event({ type: "text-delta", id: "0", delta }));
      }
      stream.enqueue(event({ type: "text-end", id: "0" }) + event({ type: "finish" }) + "data: [DONE]\n\n");
      stream.close();
    },
  });
}

// A server that stays up needs no `waitUntil`.
const context = createResumableStreamContext({ waitUntil: null });

createServer(async (request, response) => {
  const prompt = (await json(request)).messages.at(-1).parts[0].text;
  const stream = await context.createNewResumableStream(randomUUID(), () => answer(prompt));
  response.writeHead(200, { "Content-Type": "text/event-stream" });
  for await (const text of stream) response.write(text);
  response.end();
}).listen(Number(port), "127.0.0.1");
