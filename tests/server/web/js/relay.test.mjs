// The client against a real relay, which test_js_client.py starts, behind a proxy that makes trouble.

import assert from "node:assert/strict";
import { createHmac, randomUUID } from "node:crypto";
import { once } from "node:events";
import http from "node:http";
import { describe, test } from "node:test";

import { Relay, RelayError, conversationOf, emptyConversation, reduce } from "../../../../relay/server/web/client.js";
import { ALLOW, ask, chunk, ending, prompt, seeded, update } from "./frames.mjs";

const { RELAY_TEST_URL: url, RELAY_TEST_SECRET: secret } = process.env;

function mint({ seconds = 600, sessions = ["*"] } = {}) {
  const claims = { exp: Date.now() / 1000 + seconds, scope: "read prompt publish admin", sessions };
  const signed = [{ alg: "HS256" }, claims]
    .map((part) => Buffer.from(JSON.stringify(part)).toString("base64url"))
    .join(".");
  return `${signed}.${createHmac("sha256", secret).update(signed).digest("base64url")}`;
}

const direct = new Relay(url, { token: mint() });

async function post(session, route, body) {
  const headers = { Authorization: `Bearer ${mint()}` };
  const response = await fetch(`${url}/v1/sessions/${session}/${route}`, { method: "POST", headers, body });
  assert.equal(response.status, 200, await response.text());
}
const append = (session, ...frames) => post(session, "frames", JSON.stringify(frames));

async function sessionWith(...frames) {
  const session = randomUUID();
  await append(session, ...frames);
  return session;
}

/** A client whose nth request meets `trouble(n, response, forward)`. `forward()` gives the relay's answer. */
async function behind(t, trouble) {
  let count = 0;
  const server = http.createServer((request, response) => {
    const [method, headers] = [request.method, { ...request.headers, "accept-encoding": "identity" }];
    const forward = async () => {
      const upstream = request.pipe(
        http.request(url + request.url.replace("/prefix", ""), { method, headers, agent: false }),
      );
      const [answer] = await once(upstream, "response");
      response.on("close", () => upstream.destroy());
      response.writeHead(answer.statusCode, { "Content-Type": answer.headers["content-type"] ?? "" });
      return answer.on("error", () => {});
    };
    trouble(count++, response, forward);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  return new Relay(`http://127.0.0.1:${server.address().port}/prefix`, { token: mint() });
}

const pass = async (response, forward) => (await forward()).pipe(response);
const loseFirstAnswer = (n, response, forward) =>
  n ? pass(response, forward) : forward().then(() => response.destroy());

async function collect(following, react = () => {}) {
  const events = [];
  for await (const event of following) await react(event, events.push(event));
  return events;
}
const framesOf = (events) => events.filter((event) => event.type === "frame").map((event) => event.frame);
const reasonsOf = (events) =>
  events.filter((event) => event.state === "waiting").map((event) => event.reason);

describe("a client", { concurrency: true }, () => {
  test("gets every frame once, wherever its connections are cut", async (t) => {
    const sent = Array.from({ length: 150 }, (_, n) => chunk(`${n} é世😀\u2028`));
    const session = await sessionWith(...sent);
    const random = seeded(1);
    const relay = await behind(t, async (n, response, forward) => {
      const body = Buffer.concat(await (await forward()).toArray());
      response.write(body.subarray(0, 1 + random(1200)), () => (n % 2 ? response.destroy() : response.end()));
    });
    const following = relay.follow(session, { until: "now" });
    const events = await collect(following, (event) => event.state === "waiting" && following.reconnect());
    assert.deepEqual(framesOf(events), sent);
    assert.ok(reasonsOf(events).length > 30);
    assert.deepEqual(events.at(-1), { type: "end", reason: "now" });
  });

  test("outlasts a proxy's 502, a captive portal and a 429, and backs off", async (t) => {
    const session = await sessionWith(chunk("a"), ending());
    const relay = await behind(t, (n, response, forward) => {
      if (n === 0) response.writeHead(502).end("<h1>Bad Gateway</h1>");
      else if (n === 1) response.writeHead(200, { "Content-Type": "text/html" }).end("<h1>Log in</h1>");
      else if (n === 2) response.writeHead(429, { "Retry-After": "60" }).end();
      else pass(response, forward);
    });
    const following = relay.follow(session, { until: "idle" });
    const events = await collect(following, (event) => event.delay > 1000 && following.reconnect());
    assert.deepEqual(framesOf(events), [chunk("a"), ending()]);
    const [first, second, third] = events
      .filter((event) => event.state === "waiting")
      .map((event) => event.delay);
    assert.ok(first <= 500 && second >= 500 && third === 60_000);
  });

  test("gives up on a connection that has gone silent, before or after its headers", async (t) => {
    const session = await sessionWith(chunk("a"), ending());
    const relay = await behind(t, (n, response, forward) => {
      if (n === 1) response.writeHead(200, { "Content-Type": "text/event-stream" }).flushHeaders();
      if (n > 1) pass(response, forward);
    });
    const events = await collect(relay.follow(session, { until: "idle", silence: 1000 }));
    assert.deepEqual(reasonsOf(events).slice(0, 2), ["the relay went silent", "the relay went silent"]);
    assert.deepEqual(framesOf(events), [chunk("a"), ending()]);
  });

  test("renews a token that expires, even if its source fails once", async () => {
    const session = await sessionWith(chunk("a"));
    let calls = 0;
    async function token() {
      if (++calls === 1) return mint({ seconds: 6 });
      if (calls === 2) throw new Error("the app is down");
      await append(session, chunk("b"), ending());
      return mint();
    }
    const events = await collect(new Relay(url, { token }).follow(session, { until: "idle" }));
    assert.deepEqual(framesOf(events), [chunk("a"), chunk("b"), ending()]);
    assert.deepEqual(reasonsOf(events), ["the token expired", "the app is down"]);
  });

  test("throws what trying again cannot mend", async () => {
    const session = await sessionWith(chunk("a"));
    const refused = (token, id, code) =>
      assert.rejects(collect(new Relay(url, { token }).follow(id)), { name: "RelayError", code });
    await refused(() => mint({ seconds: -1 }), session, "unauthorized");
    await refused(() => ({ token: mint() }), session, "unauthorized");
    await refused("tök en", session, "unauthorized");
    await refused(() => Promise.reject(new RelayError("signed_out", "Signed out")), session, "signed_out");
    await refused(mint({ sessions: ["other"] }), session, "forbidden");
    await refused(mint(), "missing", "not_found");
    await assert.rejects(direct.getSession(".."), { code: "bad_request" });
    assert.throws(() => new Relay("localhost:8750"), /starts with http/);
  });

  test("stops at its turn's end, even if the stream broke just after that frame", async (t) => {
    const session = await sessionWith(prompt("1"), ending(), prompt("2"), ending());
    const relay = await behind(t, async (n, response, forward) => {
      response.end(
        Buffer.concat(await (await forward()).toArray())
          .toString()
          .replace(/event: end\n.*\n\n/, ""),
      );
    });
    const events = await collect(relay.follow(session, { until: "turn" }));
    assert.deepEqual(
      [framesOf(events), events.at(-1)],
      [[prompt("1"), ending()], { type: "end", reason: "turn" }],
    );
  });

  test("ends when it comes back to a session that has closed", async () => {
    const session = await sessionWith(chunk("a"), ending());
    const following = direct.follow(session);
    const events = await collect(following, async ({ type }) => {
      if (type !== "live") return;
      following.reconnect();
      await post(session, "close");
    });
    assert.deepEqual([framesOf(events).length, events.at(-1)], [2, { type: "end", reason: "closed" }]);
  });

  test("is told to reset when its cursor is not of this log", async () => {
    const events = await collect(
      direct.follow(await sessionWith(chunk("a")), { after: 12345, until: "now" }),
    );
    assert.deepEqual(events.map((event) => event.type).slice(2), ["reset", "frame", "live", "end"]);
  });

  test("lets go of its connection on abort and on break", async (t) => {
    const session = await sessionWith(chunk("a"));
    const closed = [];
    const relay = await behind(
      t,
      (n, response, forward) => closed.push(once(response, "close")) && pass(response, forward),
    );
    const stop = new AbortController();
    await collect(
      relay.follow(session, { signal: stop.signal }),
      ({ type }) => type === "live" && setTimeout(() => stop.abort()),
    );
    for await (const event of relay.follow(session)) if (event.type === "live") break;
    assert.equal((await Promise.all(closed)).length, 2);
  });

  test("starts one turn when the answer to its prompt is lost", async (t) => {
    const { sessionId } = await (
      await behind(t, loseFirstAnswer)
    ).createSession({ sessionId: `é?#%${randomUUID()}` });
    const { turn } = await (await behind(t, loseFirstAnswer)).prompt(sessionId, "Once");
    const events = (await collect(direct.follow(sessionId, { until: "now" }))).filter((event) => event.frame);
    assert.deepEqual(
      events.map(({ offset, frame }) => [offset, frame.params.prompt[0].text]),
      [[turn, "Once"]],
    );
    await assert.rejects(direct.prompt(sessionId, "Twice"), { code: "turn_running", status: 409 });
  });

  test("lists, replies and cancels", async () => {
    const session = await sessionWith(prompt("Go"), ask(7));
    const { sessions } = await direct.listSessions({ prefix: session, updatedAfter: new Date(0) });
    assert.deepEqual(
      sessions.map((each) => each.pending),
      [[ask(7)]],
    );
    await direct.reply(session, 7, ALLOW);
    await assert.rejects(direct.reply(session, 7, ALLOW), { code: "not_pending" });
    await direct.cancel(session, { turn: sessions[0].turn });
    const [, , answer, cancel] = framesOf(await collect(direct.follow(session, { until: "now" })));
    assert.deepEqual([answer.result, cancel.method], [ALLOW, "session/cancel"]);
  });
});

test("a sidebar follows the list across a cut", async () => {
  const prefix = randomUUID();
  const following = direct.followSessions({ prefix });
  const titles = [];
  for await (const event of following) {
    if (event.type === "live" && !titles.length) await direct.createSession({ sessionId: prefix, title: "One" });
    if (event.type !== "session") continue;
    if (titles.push(event.session.title) === 2) break;
    following.reconnect(300);
    await direct.updateSession(prefix, { title: "Two" });
  }
  assert.deepEqual(titles, ["One", "Two"]);
});

test("a page of turns and the events after it give what the events alone do", async () => {
  const about = [update("plan", { entries: [{ content: "Look" }] }), update("usage_update", { used: 5, size: 9 })];
  const first = [prompt("Hi"), chunk("a"), ...about, chunk("b"), ending()];
  const session = await sessionWith(...first, prompt("More"), chunk("c"), ask(7));
  let conversation = conversationOf(await direct.turns(session));
  const { queued } = await direct.prompt(session, "Later", { ifRunning: "queue" });
  await assert.rejects(direct.unqueue(session, ".."), { code: "not_queued" });
  await direct.unqueue(session, queued);
  await direct.reply(session, conversation.pending[0].id, ALLOW);
  await append(session, chunk("d"), ending());
  let whole = emptyConversation;
  for await (const event of direct.follow(session, { until: "now" })) whole = reduce(whole, event);
  for await (const event of direct.follow(session, { until: "now", after: conversation.cursor })) {
    conversation = reduce(conversation, event);
  }
  assert.deepEqual(conversation, whole);
});

test("a search goes through every page", async () => {
  const prefix = randomUUID();
  const names = Array.from({ length: 52 }, (_, number) => `${prefix}-${number}`);
  await Promise.all(names.map((name) => append(name, prompt(name === names[0] ? "Hay" : "A needle"))));
  const found = [];
  for await (const session of direct.searchSessions("NEEDLE", { prefix })) found.push(session);
  assert.deepEqual(found.map((each) => each.sessionId).sort(), names.slice(1).sort());
  assert.equal(found[0].match.snippet, "A needle");
});

test("a turn is rated, its chat is shared, and both are exported and erased", async () => {
  const session = await sessionWith(prompt("Hi"), chunk("a"), ending());
  const feedback = async () => (await direct.turns(session)).turns[0].feedback.map((each) => [each.rating, each.comment]);
  const [{ turn }] = (await direct.turns(session)).turns;
  await direct.giveFeedback(session, turn, -1, { comment: "Wrong" });
  assert.deepEqual(await feedback(), [[-1, "Wrong"]]);
  await direct.removeFeedback(session, turn);
  assert.deepEqual(await feedback(), []);
  await assert.rejects(direct.removeFeedback(session, ".."), { code: "bad_request" });
  const share = await direct.copySession(session, { newId: `${session}:share`, closed: true });
  assert.deepEqual([share.sessionId, share.closed], [`${session}:share`, true]);
  const exported = await new Response(await direct.exportSessions(session)).text();
  assert.equal(JSON.parse(exported.trim().split("\n").at(-1)).type, "complete");
  assert.equal(await direct.deleteSessions(session), 2);
  await assert.rejects(direct.getSession(share.sessionId), { code: "deleted" });
});
