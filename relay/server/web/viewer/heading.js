// The top of the page: the title, its buttons, and the dialogs that rename and delete a session.

import { byId, setText } from "./dom.js";

const [renaming, deleting] = ["renaming", "deleting"].map(byId);

for (const dialog of [renaming, deleting]) dialog.querySelector("[type=button]").onclick = () => dialog.close();
byId("manage-menu").onbeforetoggle = ({ target }) => {
  target.style.right = `${innerWidth - byId("manage").getBoundingClientRect().right}px`;
};

/** `rename(title)`, `remove()` and `share()` are missing where they are not allowed. */
export function showHeading({ title, subtitle = "", rename, remove, share }) {
  document.title = `${title} · acp-relay`;
  setText(byId("title"), title);
  setText(byId("subtitle"), subtitle);
  Object.assign(byId("share"), { hidden: !share, onclick: share || null });
  byId("manage").hidden = !rename && !remove;
  offer(byId("rename"), renaming, rename && (() => rename(byId("new-title").value.trim() || null)));
  offer(byId("delete"), deleting, remove);
}

function offer(button, dialog, action) {
  button.hidden = !action;
  if (!action) return dialog.close();
  button.onclick = () => {
    byId("manage-menu").hidePopover();
    byId("new-title").value = byId("title").textContent;
    // The action is bound now, because Back may open another session before the user confirms.
    dialog.firstElementChild.onsubmit = () => void action();
    dialog.showModal();
    if (dialog === renaming) byId("new-title").select();
  };
}
