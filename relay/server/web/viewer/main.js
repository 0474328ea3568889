// The viewer. It shows what the address names, and is built on the client that /client.js serves.

import { allowed, onToken } from "./access.js";
import { addressOf, inAddress } from "./address.js";
import { byId } from "./dom.js";
import { OpenSession } from "./session.js";
import * as sessions from "./sessions.js";
import { welcome } from "./welcome.js";
import * as wire from "./wire.js";

let session = null;
let wantsWire = matchMedia("(min-width: 1100px)").matches;

function show() {
  const sessionId = inAddress("session");
  session?.close();
  session = sessionId && new OpenSession(sessionId);
  if (!session) welcome((made, agent) => go(addressOf(made, agent)));
  for (const id of ["welcome", "agent-field"]) byId(id).hidden = Boolean(session);
  for (const id of ["scroller", "connection", "toggle-wire"]) byId(id).hidden = !session;
  byId("new").hidden = !allowed().create;
  byId("new").href = addressOf(null);
  wire.setOpen(wantsWire && Boolean(session));
  setMenu(false);
  sessions.refresh();
  if (!session) byId("prompt").focus();
}

function go(address) {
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
  go(anchor.href);
};
byId("toggle-wire").onclick = () => wire.setOpen((wantsWire = !wantsWire));
byId("menu").onclick = () => setMenu(true);
byId("scrim").onclick = () => setMenu(false);
byId("skip").onclick = () => byId(session ? "scroller" : "prompt").focus();
matchMedia("(max-width: 760px)").onchange = () => setMenu(false);
addEventListener("keydown", ({ key }) => key === "Escape" && setMenu(false));
addEventListener("popstate", show);
onToken(show);
