// Polls the relay to notice an outage. A stream cannot show one: it sends heartbeats while it waits for Redis,
// and a frozen relay or a dead connection is merely silent.

import { getOnce } from "./access.js";
import { byId, setText } from "./dom.js";
import { sleep } from "./pacing.js";
import { emit } from "./page.js";

const PAUSE_MILLISECONDS = 2000;
const OUTAGE_PAUSE_MILLISECONDS = 500;
const TIMEOUT_MILLISECONDS = 4000;
const OUTAGE = "The relay or its Redis is not answering. This page will catch up by itself.";

export let isRelayDown = false;
let lastWatcher = 0;

/**
 * Each check reads the session that `followedSession()` names, whose offset shows whether its stream keeps up.
 * With no such session, a check lists one. Calling this again replaces the earlier loop.
 */
export async function watchHealth(followedSession) {
  for (const mine = ++lastWatcher; ; ) {
    await sleep(isRelayDown ? OUTAGE_PAUSE_MILLISECONDS : PAUSE_MILLISECONDS);
    const result = document.hidden ? null : await check(followedSession());
    if (mine !== lastWatcher) return;
    if (!result) continue;
    const { status, answer } = result;
    const wasDown = isRelayDown;
    isRelayDown = !status || status >= 500;
    setText(byId("outage"), isRelayDown ? OUTAGE : "");
    if (wasDown && !isRelayDown) emit("recovery");
    if (isRelayDown !== wasDown) emit();
    if (answer) emit("healthy", answer);
    if (status === 401 || status === 403) return; // A new token starts the loop again.
  }
}

async function check(sessionId) {
  const path = sessionId ? `v1/sessions/${encodeURIComponent(sessionId)}` : "v1/sessions?limit=1";
  try {
    const response = await getOnce(path, AbortSignal.timeout(TIMEOUT_MILLISECONDS));
    // On a slow link a long answer may not arrive in time, and yet the relay has answered.
    return { status: response.status, answer: response.ok ? await response.json().catch(() => ({})) : null };
  } catch {
    return {};
  }
}
