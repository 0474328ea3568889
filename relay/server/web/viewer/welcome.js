// The page with no session open. The first message makes one.

import { allowed, relay } from "./access.js";
import { inAddress } from "./address.js";
import * as composer from "./composer.js";
import { asText, byId, element, listOf, setChildren, setText } from "./dom.js";
import * as transcript from "./transcript.js";

/** `open(sessionId, agent)` is called once the first prompt is in. */
export function welcome(open) {
  const { create, prefix, agents } = allowed();
  const pools = listOf(agents).map(asText);
  const field = byId("agent");
  field.value =
    [inAddress("agent"), ...pools].find((name) => name && (!agents || pools.includes(name))) ?? "";
  setChildren(
    byId("agents"),
    pools.map((name) => element("option", {}, name)),
  );
  document.title = "acp-relay";
  setText(byId("title"), create ? "New session" : "Sessions");
  setText(byId("subtitle"), "");
  setText(byId("banner"), "");
  setText(
    byId("welcome-hint"),
    create
      ? "Send a message. While the agent answers, reload the page, open a second tab or cut the connection. Every word still arrives, once and in order."
      : "Pick a session from the list to follow it live.",
  );
  transcript.clear();

  let made = null;
  async function send(text, idempotencyKey) {
    const agent = field.value.trim() || undefined;
    if (!made || made.agent !== agent) {
      const { sessionId } = await relay.createSession({
        sessionId: `${prefix}chat-${composer.randomHex(5)}`,
        agent,
      });
      made = { sessionId, agent };
    }
    await relay.prompt(made.sessionId, text, { idempotencyKey });
    open(made.sessionId, agent);
  }
  composer.writeTo({ send });
  composer.show({ offered: create });
}
