// How long the client stays away from a server that answers 200.

import assert from "node:assert/strict";
import { once } from "node:events";
import http from "node:http";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { Relay } from "../../../../relay/server/web/client.js";

const SOON = "retry: 10\n\n";
const LIVE = 'id: 5\nevent: live\ndata: {"type":"live","offset":5,"running":false,"pending":[]}\n\n';
const FRAME = 'id: 6\ndata: {"jsonrpc":"2.0","method":"m"}\n\n';
const EXPIRED = 'event: end\ndata: {"type":"end","reason":"token_expired"}\n\n';
const DRAIN = ": this replica is shutting down\nretry: 50\n\n";
const times = (count, stream) => Array(count).fill(stream);

/** The wait after each stream, which is text to send and milliseconds to stay quiet. They are cut short. */
async function delaysAfter(t, streams, onEvent = () => {}) {
  const left = [...streams];
  const server = http.createServer(async (request, response) => {
    response.writeHead(200, { "Content-Type": "text/event-stream" }).flushHeaders();
    for (const part of left.shift()) await (typeof part === "string" ? response.write(part) : sleep(part));
    response.end();
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  const following = new Relay(`http://127.0.0.1:${server.address().port}`, { token: () => "t" }).follow("s");
  const delays = [];
  for await (const event of following) {
    onEvent(event, server);
    if (event.state !== "waiting") continue;
    if (delays.push(event.delay) === streams.length) return delays;
    following.reconnect();
  }
}

describe("a client", { concurrency: true }, () => {
  for (const [name, stream] of Object.entries({
    nothing: [],
    "only retry": [SOON],
    "only live": [SOON, LIVE],
    "the same frame": [SOON, FRAME],
    "an expiry": [SOON, LIVE, EXPIRED],
    "a drain": [SOON, LIVE, DRAIN],
  })) {
    test(`waits longer and longer, with jitter, when every stream brings ${name}`, async (t) => {
      const delays = await delaysAfter(t, times(12, stream));
      const last = delays.slice(-5);
      assert.ok(delays[0] <= 500 && last.every((delay) => delay >= 7500 && delay <= 15_000), `${delays}`);
      assert.ok(new Set(last).size > 1);
    });
  }

  for (const [name, [stream, most]] of Object.entries({
    "a frame": [[SOON, FRAME], 500],
    "a long quiet": [[SOON, 4000], 500],
    "a drain": [[SOON, LIVE, DRAIN], 500],
    "a frame and an expiry": [[SOON, FRAME, EXPIRED], 0],
  })) {
    test(`comes back promptly after ${name}`, async (t) => {
      const delays = await delaysAfter(t, [...times(5, [SOON, LIVE]), stream]);
      assert.ok(delays.at(-2) >= 4000 && delays.at(-1) <= most, `${delays}`);
    });
  }

  test("waits as long as the server asks, whether its stream closes or breaks", async (t) => {
    const streams = [["retry: 9000\n\n"], ["retry: 9000\n\n", FRAME, 1000]];
    const cut = (event, server) => event.frame && server.closeAllConnections();
    assert.deepEqual(await delaysAfter(t, streams, cut), [9000, 9000]);
  });
});
