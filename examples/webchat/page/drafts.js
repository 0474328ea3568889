// What the user has written and the relay has not stored yet, by chat.
//
// A draft has `text` and `files`. An edit also has the `messageId` that it replaces, and the draft from `before` it.
// Drafts are kept for each user in the tab's storage, so they outlast a reload and a log-in.

import { useSyncExternalStore } from "react";
import { user } from "./relay.js";

const KEY = `drafts:${user}`;
const listeners = new Set();
let drafts = new Map(JSON.parse(sessionStorage.getItem(KEY)));

export const EMPTY = { text: "", files: [] };

export function changeDraft(id, change) {
  const draft = change(drafts.get(id) ?? EMPTY);
  drafts = new Map(drafts).set(id, draft);
  if (!draft.text && !draft.files.length && !draft.messageId) drafts.delete(id);
  listeners.forEach((listener) => listener());
  sessionStorage.setItem(KEY, JSON.stringify([...drafts]));
}

export const forgetDrafts = () => sessionStorage.removeItem(KEY);

function subscribe(listener) {
  listeners.add(listener);
  return () => listeners.delete(listener);
}

export const useDrafts = () => useSyncExternalStore(subscribe, () => drafts);
