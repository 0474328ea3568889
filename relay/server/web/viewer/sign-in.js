// The dialog that asks for a token, and the banner that says when the relay has refused one.

import { allowed, forgetToken, grantOf, hasToken, relayFor, setToken, tokenCommand } from "./access.js";
import { asSentence, byId, setText } from "./dom.js";

const FIRST_GRANT = { scopes: ["read", "prompt"], sessions: ["*"] };

const dialog = byId("sign-in");
let checking = new AbortController();
/** Several requests may be refused at once, and a dialog that was cancelled must not come back with each. */
let hasAsked = false;

/** Call this with the error of a request that the relay has refused for its token. */
export function showRefusal(error) {
  if (!hasToken() && !hasAsked) ask();
  // This is a banner, because a dialog would take the focus from someone who is typing.
  setText(byId("refused").firstChild, asSentence(error.message));
  byId("refused").hidden = false;
}

/** Calls `listener` now and after each change of the token. Its argument says whether the token was only renewed. */
export function onToken(listener) {
  function changed(isRenewal) {
    byId("refused").hidden = true;
    byId("account").hidden = !hasToken();
    setText(byId("account-name"), hasToken() ? allowed().subject || "Signed in" : "No token");
    listener(isRenewal);
  }
  dialog.querySelector("form").onsubmit = async (event) => {
    event.preventDefault();
    const typed = byId("token").value.trim().replace(/^Bearer\s+/i, "");
    checking.abort();
    const { signal } = (checking = new AbortController());
    try {
      await relayFor(typed).listSessions({ limit: 1, signal });
    } catch (error) {
      return signal.aborted || setText(byId("sign-in-problem"), asSentence(error.message));
    }
    dialog.close();
    changed(setToken(typed));
  };
  changed(false);
}

function ask() {
  if (dialog.open) return;
  hasAsked = true;
  setText(byId("sign-in-problem"), "");
  // The command renews the present token: the same user, with the same rights.
  setText(dialog.querySelector("pre"), tokenCommand({ ...(grantOf() ?? FIRST_GRANT), subject: allowed().subject }));
  byId("forget-token").hidden = !hasToken();
  byId("account").hidden = false;
  dialog.showModal();
}

byId("change-token").onclick = byId("refused").lastChild.onclick = ask;
byId("cancel-token").onclick = () => dialog.close();
byId("forget-token").onclick = () => {
  forgetToken();
  location.reload();
};
dialog.onclose = () => {
  if (dialog.open) return; // The event comes late, and the dialog has been opened again.
  checking.abort();
  byId("token").value = "";
};
