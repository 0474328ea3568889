// The viewer's entry point. It opens the session that the address names, or else the page for a new session.

import { byId } from "./dom.js";
import { watchHealth } from "./health.js";
import { queryParameter } from "./page.js";
import * as pools from "./pools.js";
import * as rawStream from "./raw-stream.js";
import { clearSearch } from "./search.js";
import { OpenSession } from "./session.js";
import * as sessionList from "./session-list.js";
import { isShare } from "./sharing.js";
import { showSearch } from "./sidebar.js";
import { onToken } from "./sign-in.js";
import { Welcome } from "./welcome.js";

let page = null;
// The visitor of a shared link has come for the conversation.
let wantsRawStream =
  matchMedia("(min-width: 1100px)").matches && !isShare({ sessionId: queryParameter("session"), closed: true });

function show() {
  const sessionId = queryParameter("session");
  page?.close();
  showSearch();
  sessionList.watch(sessionId);
  page = sessionId ? new OpenSession(sessionId, navigate) : new Welcome(navigate);
  byId("welcome").hidden = Boolean(sessionId);
  for (const id of ["scroller", "connection", "toggle-wire"]) byId(id).hidden = !sessionId;
  rawStream.setOpen(wantsRawStream && Boolean(sessionId));
  setMenu(false);
  if (!sessionId) byId("prompt").focus();
}

function navigate(address) {
  history.pushState(null, "", address);
  show();
}

/** On a narrow screen the list slides over the conversation. */
function setMenu(open) {
  const wasOpen = document.body.classList.contains("menu-open");
  document.body.classList.toggle("menu-open", open);
  byId("menu").ariaExpanded = open;
  document.querySelector("main").inert = byId("wire").inert = open;
  if (open) byId("sidebar").querySelector("a:not([hidden]), input").focus();
  else if (wasOpen) byId("menu").focus();
}

byId("sidebar").onclick = (event) => {
  const anchor = event.target.closest("a");
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  navigate(anchor.href);
};
byId("toggle-wire").onclick = () => rawStream.setOpen((wantsRawStream = !wantsRawStream));
byId("menu").onclick = () => setMenu(true);
byId("scrim").onclick = () => setMenu(false);
byId("skip").onclick = () => byId(queryParameter("session") ? "scroller" : "prompt").focus();
matchMedia("(max-width: 760px)").onchange = () => setMenu(false);
addEventListener("keydown", ({ key }) => key === "Escape" && setMenu(false));
addEventListener("popstate", show);
onToken((isRenewal) => {
  // A token with other claims may cover less, so nothing that the last one has read stays.
  if (!isRenewal) for (const clear of [pools.clear, sessionList.clear, clearSearch]) clear();
  pools.load();
  showSearch(true);
  if (isRenewal) page.resume();
  else show();
  watchHealth(() => page.followedSession);
  sessionList.follow();
});
