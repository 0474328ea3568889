// Holds the documents of the listed sessions and of the open one, and keeps them current from the list's stream.

import { relay } from "./access.js";
import { emit, on } from "./page.js";
import { describeError } from "./problems.js";

const PAGE = 50;

export const list = { prefix: "", pages: 1, sessions: [], hasMore: false, loaded: false, problem: "" };
export let watched = { sessionId: null, document: null, removed: false };

let reading = new AbortController();
let streaming = new AbortController();
/** The changes that the stream has sent during a read. They may be newer than the read's response. */
let changesDuringRead = null;
let isLive = false;

// Over HTTP/1.1 a browser has six connections to a host. So only the tab that was used last has the
// stream, and any others in view read the list after each health check.
const tabs = new BroadcastChannel("acp-relay list");
tabs.onmessage = () => streaming.abort();
addEventListener("focus", () => streaming.signal.aborted && follow());
on("healthy", () => (!isLive || list.problem) && !changesDuringRead && read());
on("recovery", () => (streaming.signal.aborted ? read() : follow()));

/** Forgets what an earlier token has listed. */
export function clear() {
  Object.assign(list, { pages: 1, sessions: [], hasMore: false, loaded: false, problem: "" });
  emit();
}

export function watch(sessionId) {
  watched = { sessionId, document: null, removed: false };
  read();
}

export function setQuery(prefix, pages) {
  Object.assign(list, { prefix, pages });
  read();
}

export async function follow() {
  streaming.abort();
  const { signal } = (streaming = new AbortController());
  signal.onabort = () => (isLive = false);
  tabs.postMessage("mine");
  try {
    for await (const event of relay.followSessions({ signal })) {
      if (signal.aborted) return;
      if (event.type === "connection") isLive = false;
      if (event.type === "live" || event.type === "reset") {
        isLive = true;
        read();
      }
      if (event.type === "session") applyChange(event.session.sessionId, event.session);
      if (event.type === "removed") applyChange(event.sessionId, null);
    }
  } catch (error) {
    [isLive, list.problem] = [false, describeError(error)];
    emit();
  }
}

/** `document` is null for a session that is gone. */
export function applyChange(sessionId, document) {
  changesDuringRead?.set(sessionId, document);
  if (sessionId === watched.sessionId) Object.assign(watched, { document, removed: !document });
  const sessions = list.sessions.filter((each) => each.sessionId !== sessionId);
  if (document && sessionId.startsWith(list.prefix)) sessions.push(document);
  sessions.sort((one, other) => other.updatedAt.localeCompare(one.updatedAt));
  list.sessions = sessions.slice(0, list.pages * PAGE);
  list.hasMore ||= sessions.length > list.sessions.length;
  emit("session", { sessionId, document });
  emit();
}

async function read() {
  reading.abort();
  const { signal } = (reading = new AbortController());
  const changes = (changesDuringRead = new Map());
  try {
    const [listed, open] = await Promise.all([readPages(signal), readWatched(signal)]);
    signal.throwIfAborted();
    Object.assign(list, listed, { loaded: true, problem: "" });
    Object.assign(watched, open);
    for (const change of changes) applyChange(...change);
  } catch (error) {
    if (signal.aborted) return;
    list.problem = describeError(error);
  }
  changesDuringRead = null;
  emit();
}

async function readPages(signal) {
  const sessions = new Map();
  let cursor;
  for (let page = 0; page < list.pages && cursor !== null; page++) {
    const answer = await relay.listSessions({ prefix: list.prefix || undefined, limit: PAGE, cursor, signal });
    for (const session of answer.sessions) sessions.set(session.sessionId, session);
    cursor = answer.next;
  }
  return { sessions: [...sessions.values()], hasMore: cursor !== null };
}

async function readWatched(signal) {
  if (!watched.sessionId || watched.removed) return {}; // Asking again would only bring the same refusal.
  try {
    return { document: await relay.getSession(watched.sessionId, { signal }), removed: false };
  } catch (error) {
    return { removed: error.code === "deleted" }; // The session's own stream reports any other error.
  }
}
