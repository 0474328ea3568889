// The page that is shown while no session is open. Sending the first message creates a session.

import { allowed, relay } from "./access.js";
import { choicesOfPool, withdrawnFrom } from "./choices.js";
import * as composer from "./composer.js";
import { showOlderBranch, showQueue } from "./dock.js";
import { byId, element, setChildren, setText } from "./dom.js";
import { showHeading } from "./heading.js";
import { showOptions } from "./options.js";
import { addressOf, amendAddress, on, queryParameter } from "./page.js";
import { poolNamed, pools, read as readPools } from "./pools.js";
import { showProblem } from "./problems.js";
import * as transcript from "./transcript.js";

const picker = byId("agent");

export class Welcome {
  #open = new AbortController();

  constructor(navigate) {
    transcript.clear();
    showQueue([]);
    showOlderBranch(null);
    for (const id of ["banner", "context"]) setText(byId(id), "");
    picker.onchange = keepPool;
    composer.setTarget({
      name: "",
      options: () => ({}),
      prepare: createSession,
      prompt: (...request) => relay.prompt(...request),
      sent: (sessionId) => navigate(addressOf(sessionId)),
    });
    on("change", draw, this.#open.signal);
    draw();
  }

  close() {
    this.#open.abort();
    picker.hidden = true;
  }

  resume() {
    showProblem("");
    draw();
  }
}

/** The pool goes into the address, so that no other is picked automatically. */
function keepPool() {
  amendAddress({ agent: picker.value });
  composer.renewKey();
}

function draw() {
  const { create } = allowed();
  const names = poolNames();
  const label = (name) => (poolNamed(name)?.workers ? name : `${name} (no workers)`);
  const options = names.toSorted().map((value) => element("option", { value }, label(value)));
  // The options are replaced only if they differ, since replacing them closes an open picker.
  if (picker.textContent !== options.map(({ text }) => text).join("")) setChildren(picker, options);
  picker.value = names[0];
  picker.hidden = !names.length;
  const [pool, choices] = [poolNamed(names[0]), choicesOfPool(names[0])];
  showOptions(pool, choices.values, (id, value) => {
    choices.set(id, value);
    keepPool();
  });
  showHeading({ title: create ? "New session" : "Sessions" });
  setText(
    byId("welcome-hint"),
    create
      ? "Send a message. While the agent answers, reload the page, open a second tab or cut the connection. Every word still arrives, once and in order."
      : "Pick a session from the list to follow it live.",
  );
  composer.show({ offered: create, pool });
}

/** The first name is the pool to use: the one in the address, or else one that has workers. */
function poolNames() {
  const { agents } = allowed();
  const known = pools.toSorted((one, other) => Boolean(other.workers) - Boolean(one.workers));
  const names = new Set([queryParameter("agent"), ...known.map(({ name }) => name), ...(agents ?? [])]);
  return [...names].filter((name) => name && (!agents || agents.includes(name)));
}

async function createSession(idempotencyKey, signal) {
  if (!pools.length) await readPools(); // A session that is created with no pool never gets one.
  const [agent] = poolNames();
  const choices = choicesOfPool(agent);
  choices.remove(await withdrawnFrom(agent, choices.values));
  // The session is named after the idempotency key, so that a retry creates no second session.
  const sessionId = `${allowed().prefixes[0]}chat-${idempotencyKey.slice(0, 12)}`;
  await relay.createSession({ sessionId, agent, config: choices.values, signal }).catch((error) => {
    if (error.code !== "exists") throw error;
  });
  return sessionId;
}
