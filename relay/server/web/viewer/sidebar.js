// Draws the sidebar: the search box, and the list of sessions or what the search has found.

import { allowed } from "./access.js";
import { byId, element, joinWithDots, setChildren, setText } from "./dom.js";
import { isRelayDown } from "./health.js";
import { marked } from "./matches.js";
import { throttled } from "./pacing.js";
import { addressOf, amendAddress, on, queryParameter } from "./page.js";
import { search, searchFor, searchFurther } from "./search.js";
import { list, setQuery } from "./session-list.js";
import { isShare } from "./sharing.js";

const TYPING_MILLISECONDS = 200;
const SESSION_ID = /^[^\s/{}*]{1,200}$/;
// A snippet is one line, in which the signs that make headings and tables only get in the way.
const MARKDOWN_LAYOUT = /\s(#{2,6}|\|[|:-]*)(?=\s)/g;
const UNITS = [
  [86_400, "d"],
  [3600, "h"],
  [60, "min"],
];

const box = byId("search");
let rows = new Map();
let typing;

/** Shows the search that the address names. With `again`, it searches even if those words are shown already. */
export function showSearch(again = false) {
  const query = queryParameter("q") ?? "";
  clearTimeout(typing);
  if (box.value.trim() !== query) box.value = query;
  if (query === search.query && !again) return;
  searchFor(query);
  // A single word may also be the start of a session's id.
  const prefix = SESSION_ID.test(query) ? query : "";
  if (prefix !== list.prefix) setQuery(prefix, 1);
}

function searchAsTyped(again) {
  amendAddress({ q: box.value.trim() });
  showSearch(again);
}

box.oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(searchAsTyped, TYPING_MILLISECONDS, false);
};
box.onkeydown = (event) => {
  if (event.isComposing) return;
  if (event.key === "Enter") searchAsTyped(true);
  if (event.key === "ArrowDown") byId("sessions").querySelector("a")?.focus();
};
byId("more-sessions").onclick = () => (search.hasMore ? searchFurther() : setQuery(list.prefix, list.pages + 1));

const drawSoon = throttled(() => {
  const { query, results, isRunning } = search;
  const showsList = !query || list.prefix === query;
  const listed = showsList ? list.sessions.filter(({ sessionId }) => sessionId.startsWith(query)) : [];
  const focused = byId("sessions").querySelector(":focus");
  const drawn = new Map();
  for (const session of [...results, ...listed]) {
    if (!drawn.has(session.sessionId)) drawn.set(session.sessionId, draw(session));
  }
  rows = drawn;
  setChildren(byId("sessions"), [...rows.values()]);
  focused?.focus({ preventScroll: true }); // A row loses the focus when it is moved.
  byId("new").hidden = !allowed().create;
  byId("new").href = addressOf(null);
  byId("more-sessions").hidden = !search.hasMore && !(showsList && list.hasMore);
  const isEmpty = list.loaded && !isRunning && !rows.size;
  const emptiness = isEmpty && (query ? "Nothing was found." : "No sessions yet.");
  setText(byId("sessions-note"), search.problem || list.problem || (isRunning && "Searching…") || emptiness || "");
  // A session that was written by plain XADD, or does not exist yet, is not listed but can be opened.
  Object.assign(byId("open-unlisted"), { hidden: !(isEmpty && list.prefix), href: addressOf(list.prefix) });
  setText(byId("open-unlisted"), `Open the session with the id ${list.prefix}`);
});
on("change", drawSoon);
on("healthy", drawSoon); // This keeps texts such as "5 min ago" current.

function draw(session) {
  const { sessionId, title, running, pending, closed, updatedAt, match } = session;
  const parts = () => ["span.id", "span.snippet", "span.state"].map((tag) => element(tag));
  const row = rows.get(sessionId) ?? element("li", {}, element("a", {}, parts()));
  const anchor = row.firstChild;
  const [name, snippet, label] = anchor.children;
  const state = isRelayDown ? "idle" : pending.length ? "asking" : running ? "running" : "idle";
  const idle = joinWithDots(closed && (isShare(session) ? "Shared copy" : "Closed"), ago(updatedAt));
  const labels = { asking: "Needs an answer", running: "Running", idle };
  anchor.href = addressOf(sessionId, match?.turn);
  anchor.title = sessionId;
  anchor.ariaCurrent = sessionId === queryParameter("session") ? "page" : null;
  anchor.dataset.state = state;
  setMarked(name, title?.trim() || sessionId, match ? search.words : []);
  setMarked(snippet, match?.turn ? match.snippet.replace(MARKDOWN_LAYOUT, "") : "", search.words);
  setText(label, labels[state]);
  return row;
}

/** Replacing a node under the pointer would swallow a click, so this changes only what differs. */
function setMarked(node, text, words) {
  const next = element("span", { className: node.className }, marked(text, words));
  if (!next.isEqualNode(node)) node.replaceChildren(...next.childNodes);
}

function ago(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  const [size, unit] = UNITS.find(([size]) => seconds >= size) ?? [];
  return size ? `${Math.floor(seconds / size)} ${unit} ago` : "Just now";
}
