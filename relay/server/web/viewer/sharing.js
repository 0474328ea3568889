// The dialog that shares a chat. A share is a closed copy of the branch that is shown, and deleting it revokes it.
//
// A share's id starts with that of its chat. So any tab can list a chat's shares, and whatever covers the chat
// by a prefix, be it a token or an erasure, covers them too.

import { allowed, grantOf, hasToken, relay, tokenCommand } from "./access.js";
import { byId, copyOnClick, element, randomId, setChildren, setText } from "./dom.js";
import { describeError } from "./problems.js";
import { applyChange } from "./session-list.js";

const SHARE_SUFFIX = /\.share-[0-9a-f]{24}$/;
const VISITOR_SECONDS = 7 * 86_400;
const TOO_WIDE = "That token allows more than reading this copy, so it was not put in the link.";

const dialog = byId("sharing");

byId("close-sharing").onclick = () => dialog.close();

export const isShare = ({ sessionId, closed }) => closed && SHARE_SUFFIX.test(sessionId);

export const mayShare = (sessionId) =>
  !SHARE_SUFFIX.test(sessionId) && allowed().prefixes.some((prefix) => sessionId.startsWith(prefix));

/** Opens the dialog for the branch that ends with `leaf`. It closes when `pageSignal` aborts. */
export function openSharing(sessionId, leaf, pageSignal) {
  const prefix = `${sessionId}.share-`;
  const [list, create] = [element("ul", { ariaLabel: "Links" }), byId("create-link")];
  const rows = new Map();
  // The id stays until a copy is confirmed, so that trying again makes no second one.
  let newId = null;

  async function run(button, action) {
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = true;
    setText(byId("sharing-problem"), "");
    await action().catch((error) => list.isConnected && setText(byId("sharing-problem"), describeError(error)));
    button.ariaDisabled = false;
  }
  function add(share) {
    if (!rows.has(share.sessionId)) rows.set(share.sessionId, row(share, (button) => run(button, () => revoke(share))));
    setChildren(list, [...rows.values()]);
    return rows.get(share.sessionId);
  }
  async function revoke({ sessionId: shareId }) {
    await relay.deleteSession(shareId);
    applyChange(shareId, null);
    rows.get(shareId).remove();
    rows.delete(shareId);
    create.focus();
  }
  async function share() {
    newId ??= prefix + randomId().slice(0, 24);
    const copy = await relay.copySession(sessionId, { newId, leaf, closed: true });
    newId = null;
    add(copy).querySelector("input").focus();
  }
  async function load() {
    for (let cursor; cursor !== null; ) {
      const page = await relay.listSessions({ prefix, cursor });
      page.sessions.filter(isShare).forEach(add);
      cursor = page.next;
    }
  }

  byId("links").replaceChildren(list);
  setText(byId("sharing-limits"), limits());
  create.ariaDisabled = false;
  create.onclick = () => run(create, share);
  pageSignal.addEventListener("abort", () => dialog.close());
  dialog.showModal();
  run(list, load);
}

function limits() {
  if (!hasToken()) return "This relay asks for no token, so whoever can open the link can open every other chat too.";
  const revoking = allowed().delete ? "" : " Your token cannot revoke a link, since that takes the admin scope.";
  return `A visitor needs a token for the copy, which only the holder of the relay's secret can make.${revoking}`;
}

function row({ sessionId, createdAt }, revoke) {
  const address = new URL(`?${new URLSearchParams({ session: sessionId })}`, location.href).href;
  const link = element("input", { ariaLabel: "Link", readOnly: true, value: address, onfocus: () => link.select() });
  const copy = element("button", { type: "button" }, "Copy link");
  copyOnClick(copy, link);
  const made = new Date(createdAt).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return element(
    "li",
    {},
    element("p.hint", {}, `Made on ${made}`),
    hasToken() && visitorToken(sessionId, (token) => (link.value = token ? `${address}#token=${token}` : address)),
    element(
      "div.actions",
      {},
      link,
      copy,
      allowed().delete && element("button.danger", { type: "button", onclick: ({ target }) => revoke(target) }, "Revoke"),
    ),
  );
}

/** The page cannot make a token, and must not hand on the user's own. So it takes one that reads only the share. */
function visitorToken(sessionId, onToken) {
  const wanted = { scopes: ["read"], sessions: [sessionId] };
  const problem = element("p.problem", { role: "alert" });
  function oninput({ target }) {
    const token = target.value.trim();
    const { scopes, sessions } = grantOf(token) ?? {};
    const isNarrow = JSON.stringify({ scopes, sessions }) === JSON.stringify(wanted);
    setText(problem, !token || isNarrow ? "" : scopes ? TOO_WIDE : "That is not a token of this relay.");
    onToken(isNarrow && token);
  }
  const properties = { ariaLabel: "Visitor's token", placeholder: "Paste that token to put it in the link", oninput };
  return [
    element("pre", {}, tokenCommand({ ...wanted, ttl: VISITOR_SECONDS })),
    element("input", { ...properties, autocomplete: "off", spellcheck: false }),
    problem,
  ];
}
