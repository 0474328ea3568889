// The token: where it is kept, what it allows, and the dialog that asks for one.
// Its claims only decide what the page offers. The relay checks them.

import { Relay } from "../client.js";
import { asText, byId, listOf, setText } from "./dom.js";

const base = new URL("..", import.meta.url);
const STORAGE_KEY = `acp-relay token ${base.pathname}`;
const dialog = byId("sign-in");

// A link can hand over a token in its fragment, which no server sees.
const given = () => new URLSearchParams(location.hash.slice(1)).get("token");
addEventListener("hashchange", () => given() && location.reload());
if (given()) {
  sessionStorage.setItem(STORAGE_KEY, given());
  history.replaceState(null, "", location.pathname + location.search);
}
let token = sessionStorage.getItem(STORAGE_KEY);

export let relay = new Relay(base, { token });

/** Without a token that can be read, everything is offered, and the relay has the last word. */
export function allowed() {
  const { scope, sessions, agents, sub } = claims() ?? { scope: "read prompt", sessions: ["*"] };
  const prompt = asText(scope).split(/\s+/).includes("prompt");
  const prefix = listOf(sessions)
    .map(asText)
    .find((pattern) => pattern.endsWith("*"));
  return {
    prompt,
    create: prompt && prefix !== undefined,
    prefix: prefix?.slice(0, -1),
    agents,
    subject: asText(sub),
  };
}

function claims() {
  try {
    const payload = atob(token.split(".")[1].replaceAll("-", "+").replaceAll("_", "/"));
    const found = JSON.parse(
      new TextDecoder().decode(Uint8Array.from(payload, (each) => each.charCodeAt(0))),
    );
    return found.sessions ? found : null;
  } catch {
    return null;
  }
}

export function askForToken(problem = "") {
  if (dialog.open) return;
  setText(byId("sign-in-problem"), token ? problem : "");
  byId("forget-token").hidden = !token;
  byId("account").hidden = false; // the way back, for someone who closes the dialog
  dialog.showModal();
}

/** Calls `listener` now, and whenever the token has changed. */
export function onToken(listener) {
  function changed() {
    byId("account").hidden = !token;
    setText(byId("account-name"), token ? allowed().subject || "Signed in" : "No token");
    listener();
  }
  byId("change-token").onclick = () => askForToken();
  byId("forget-token").onclick = () => {
    sessionStorage.removeItem(STORAGE_KEY);
    location.reload();
  };
  dialog.querySelector("form").onsubmit = async (event) => {
    event.preventDefault();
    const typed = byId("token")
      .value.trim()
      .replace(/^Bearer\s+/i, "");
    const candidate = new Relay(base, { token: typed });
    try {
      await candidate.listSessions({ limit: 1 });
    } catch (error) {
      return setText(byId("sign-in-problem"), sentence(error));
    }
    [token, relay] = [typed, candidate];
    sessionStorage.setItem(STORAGE_KEY, token);
    byId("token").value = "";
    dialog.close();
    changed();
  };
  changed();
}

export function sentence({ message }) {
  return `${message[0].toUpperCase()}${message.slice(1).replace(/\.$/, "")}.`;
}

/** An error in words. If a new token would mend it, this also asks for one. */
export function explain(error) {
  if (error.code === "unauthorized") askForToken(sentence(error));
  return sentence(error);
}
