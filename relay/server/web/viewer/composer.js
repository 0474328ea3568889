// The prompt box, with Send and Stop. What was typed stays in it until the relay has taken it.

import { explain } from "./access.js";
import { byId, setText } from "./dom.js";
import { ignoreDoubleClicks } from "./seen.js";

const [form, box, send, stop] = ["composer", "prompt", "send", "stop"].map(byId);
let target = null;
let sending = false;
let unconfirmed = null;

const draftKey = () => `acp-relay draft ${location.pathname} ${target.sessionId ?? ""}`;

/** `next` has a `sessionId`, `send(text, key)` and `stop()`. */
export function writeTo(next) {
  target = next;
  unconfirmed = null;
  box.value = sessionStorage.getItem(draftKey()) ?? "";
  setText(byId("problem"), "");
}

/** `refusal` stands in for the box, where there is nothing to offer. */
export function show({ offered, running = false, refusal = "" }) {
  const focused = document.activeElement;
  form.hidden = !offered;
  stop.hidden = !running;
  send.hidden = running;
  if (focused.hidden && form.contains(focused)) box.focus();
  setText(byId("read-only"), refusal);
}

/** Runs an action, and shows why if it fails. Resolves to whether it worked. */
export async function attempt(action) {
  setText(byId("problem"), "");
  try {
    await action();
    return true;
  } catch (error) {
    // Someone else was quicker, and the stream is about to show it.
    if (error.code === "not_pending" || error.code === "turn_ended") return true;
    setText(byId("problem"), explain(error));
    return false;
  }
}

export const randomHex = (bytes) =>
  Array.from(crypto.getRandomValues(new Uint8Array(bytes)), (byte) =>
    byte.toString(16).padStart(2, "0"),
  ).join("");

box.oninput = () => sessionStorage.setItem(draftKey(), box.value);
box.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
ignoreDoubleClicks(form); // Send and Stop take each other's place
stop.onclick = () => attempt(() => target.stop());
form.onsubmit = async (event) => {
  event.preventDefault();
  const [text, draft, to] = [box.value, draftKey(), target];
  if (sending || send.hidden || !text.trim()) return;
  // A prompt that seemed to fail may have arrived, so sending it again uses the same key.
  if (unconfirmed?.text !== text) unconfirmed = { text, key: randomHex(16) };
  send.ariaDisabled = sending = true;
  if (await attempt(() => to.send(text, unconfirmed.key))) {
    unconfirmed = null;
    sessionStorage.removeItem(draft);
    if (target === to && box.value.startsWith(text)) box.value = box.value.slice(text.length);
  }
  send.ariaDisabled = sending = false;
};
