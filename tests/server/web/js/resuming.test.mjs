import assert from "node:assert/strict";
import { once } from "node:events";
import http from "node:http";
import { test } from "node:test";

import { RelayError, resumingFetch } from "../../../../relay/server/web/client.js";

test("a refusal to resume an answer is thrown as a sentence", async (t) => {
  const server = http.createServer((request, response) => {
    if (request.headers["last-event-id"]) {
      response.writeHead(409).end(JSON.stringify({ code: "unknown_turn", detail: "load the chat again" }));
    } else {
      response.writeHead(200, { "Content-Type": "text/event-stream" }).end("data: {}\nid: 5\n\n");
    }
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());

  const reader = (await resumingFetch(`http://127.0.0.1:${server.address().port}`)).body.getReader();
  await reader.read();
  const error = await reader.read().catch((thrown) => thrown);
  assert.ok(error instanceof RelayError);
  assert.deepEqual([error.code, error.message], ["unknown_turn", "load the chat again"]);
});
