// A `fetch` for the AI SDK's and AG-UI's clients, which makes one unbroken response of many connections.
//
// The relay gives the last event of each frame an id, and ends a whole response with `: done`. Events are passed
// on only up to such a mark, so a connection can break anywhere.

import { backoff, isPassing, pause, randomKey, refusal } from "./http.js";

const RESUMING_ATTEMPTS = 12;
const SILENCE_MILLISECONDS = 45_000;

async function resumingFetch(input, init, { fetch = globalThis.fetch, silence = SILENCE_MILLISECONDS } = {}) {
  const request = new Request(input, init);
  const body = request.body ? await request.arrayBuffer() : undefined;
  const headers = new Headers(request.headers);
  if (body && !headers.has("Idempotency-Key")) headers.set("Idempotency-Key", randomKey());
  const leaving = new AbortController();
  const leave = () => leaving.abort(request.signal.reason);
  request.signal.addEventListener("abort", leave);
  if (request.signal.aborted) leave();
  let failures = 0;
  let connection;

  /** What `promise` gives, unless the relay is silent for too long. */
  async function heard(promise) {
    const timer = setTimeout(() => connection.abort(new TypeError("the network went silent")), silence);
    return promise.finally(() => clearTimeout(timer));
  }

  async function wait(error) {
    if (failures >= RESUMING_ATTEMPTS) throw error;
    await pause(failures++ ? backoff(failures - 2) : Math.random() * 100, leaving.signal);
    leaving.signal.throwIfAborted();
  }

  async function connect() {
    for (;;) {
      leaving.signal.throwIfAborted();
      const attempt = (connection = new AbortController());
      leaving.signal.onabort = () => attempt.abort(leaving.signal.reason);
      const { method, credentials } = request;
      try {
        const options = { credentials, ...init, method, body, headers: new Headers(headers), signal: attempt.signal };
        const response = await heard(fetch(request.url, options));
        const isFinal = response.status === 429 || response.status === 500 || !isPassing(response);
        if (isFinal || failures >= RESUMING_ATTEMPTS) return response;
        attempt.abort();
        await wait();
      } catch (error) {
        await wait(error);
      }
    }
  }

  async function* frames(response) {
    for (;;) {
      let error = new TypeError("the network closed the response early");
      try {
        if (yield* framesOf(response.body.getReader())) return;
      } catch (caught) {
        error = caught;
      }
      connection.abort();
      await wait(error);
      response = await connect();
      if (!isStream(response)) throw await refusal(response);
    }
  }

  /** Returns whether the response is whole. */
  async function* framesOf(reader) {
    const decoder = new TextDecoder();
    let [rest, frame, beats] = ["", "", 0];
    for (let read; !(read = await heard(reader.read())).done; ) {
      const text = decoder.decode(read.value, { stream: true });
      rest += text;
      if (!text.includes("\n")) continue; // or a large event would be split again for each piece
      const blocks = rest.split("\n\n");
      rest = blocks.pop();
      let whole = "";
      for (const block of blocks) {
        if (block === ": done" || block === ": again") {
          yield block === ": done" ? whole + frame : whole;
          return block === ": done";
        }
        if (!block.startsWith(":")) frame += `${block}\n\n`;
        const id = /\nid: (\S+)$/.exec(block.slice(-64))?.[1];
        if (!id) continue;
        headers.set("Last-Event-ID", id);
        [whole, frame, failures] = [whole + frame, "", 0];
      }
      if (whole) yield whole;
      // The first heartbeat comes at once. A second shows that the connection works, though the agent is silent.
      if (blocks.includes(": heartbeat") && ++beats > 1) failures = 0;
    }
    return false;
  }

  const first = await connect();
  if (!isStream(first)) return first;
  const [source, encoder] = [frames(first), new TextEncoder()];
  const stream = new ReadableStream({
    async pull(controller) {
      const { done, value } = await source.next();
      if (done) controller.close();
      else controller.enqueue(encoder.encode(value));
    },
    cancel: (reason) => leaving.abort(reason),
  });
  return new Response(stream, first);
}

function isStream(response) {
  return response.status === 200 && response.headers.get("Content-Type")?.startsWith("text/event-stream");
}

export { resumingFetch };
