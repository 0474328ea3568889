// The list of sessions, read again every few seconds while the page is in view.

import { explain, relay } from "./access.js";
import { addressOf, inAddress } from "./address.js";
import { byId, element, setChildren, setText } from "./dom.js";

const REFRESH_MILLISECONDS = 3000;
const UNITS = [
  [86_400, "d"],
  [3600, "h"],
  [60, "min"],
];

let pages = 1;
let rows = new Map();
let reading = new AbortController();
let timer;
let soon = null;

byId("filter").oninput = () => {
  pages = 1;
  refresh();
};
byId("more-sessions").onclick = () => {
  pages++;
  refresh();
};
document.addEventListener("visibilitychange", () => document.hidden || refresh());

/** For changes that may come many times a second. */
export function refreshSoon() {
  soon ??= setTimeout(() => {
    soon = null;
    refresh();
  }, 300);
}

export async function refresh() {
  clearTimeout(timer);
  reading.abort();
  const { signal } = (reading = new AbortController());
  const prefix = byId("filter").value.trim() || undefined;
  try {
    const sessions = [];
    let cursor;
    for (let page = 0; page < pages && cursor !== null; page++) {
      const answer = await relay.listSessions({ prefix, cursor, signal });
      sessions.push(...answer.sessions);
      cursor = answer.next;
    }
    show(sessions);
    byId("more-sessions").hidden = !cursor;
    // Not every session is listed: a bare one is not, nor one that is still to come.
    const open = prefix && element("a", { href: addressOf(prefix) }, `Open ${prefix}`);
    if (sessions.length) setText(byId("sessions-note"), "");
    else
      byId("sessions-note").replaceChildren(...(prefix ? ["None is listed. ", open] : ["No sessions yet."]));
    if (prefix && !sessions.length) return;
  } catch (error) {
    if (signal.aborted) return;
    setText(byId("sessions-note"), explain(error));
    if (error.status === 401 || error.status === 403) return;
  }
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MILLISECONDS);
}

function show(sessions) {
  rows = new Map(sessions.map((session) => [session.sessionId, draw(session)]));
  setChildren(byId("sessions"), [...rows.values()]);
}

function draw({ sessionId, running, pending, closed, updatedAt }) {
  const row =
    rows.get(sessionId) ??
    element("li", {}, element("a", {}, element("span.id", {}, sessionId), element("span.state")));
  const anchor = row.firstChild;
  anchor.href = addressOf(sessionId);
  anchor.title = sessionId;
  anchor.ariaCurrent = sessionId === inAddress("session") ? "page" : null;
  anchor.dataset.state = pending.length ? "asking" : running ? "running" : "idle";
  const idle = (closed ? "Closed · " : "") + ago(updatedAt);
  setText(anchor.lastChild, pending.length ? "Needs an answer" : running ? "Running" : idle);
  return row;
}

function ago(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  const [size, unit] = UNITS.find(([size]) => seconds >= size) ?? [];
  return size ? `${Math.floor(seconds / size)} ${unit} ago` : "Just now";
}
