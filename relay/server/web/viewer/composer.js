// The prompt box and its buttons. What the user has typed stays in the box until the relay has accepted it.

import * as attachments from "./attachments.js";
import { ignoreDoubleClicks } from "./click-guard.js";
import * as commands from "./commands.js";
import { byId, copyOnClick, listOf, setText } from "./dom.js";
import { draftNamed } from "./drafts.js";
import { attempt, showError, showProblem } from "./problems.js";
import * as sending from "./sending.js";
import * as uploads from "./uploads.js";

const SETTLE_MILLISECONDS = 500;

const [form, box, send, stop, interrupt] = ["composer", "prompt", "send", "stop", "interrupt"].map(byId);
let target;
let draft;
let isFocusNew = false;
let state = { offered: false };

/**
 * Sets where prompts go: to a new session, to the open one, or into an edit of an earlier prompt.
 *
 * Member of `next`                    Is
 * name                                the name of its draft
 * sessionId                           the session, if that exists already
 * options()                           the options of a prompt that is sent now, such as its parent
 * prepare(key, signal)                what has to happen before a prompt. It resolves to the session's id
 * prompt(sessionId, prompt, options)  what sends the prompt
 * sent(sessionId)                     optional, and called if this is still the target once the prompt is stored
 * original, cancel()                  for an edit: the prompt that it starts from, and what leaves the edit
 */
export function setTarget(next) {
  [target, draft] = [next, draftNamed(next.name)];
  state = { ...state, branch: undefined };
  if (next.original && draft.isEmpty) {
    const blocks = next.original.content.filter(({ type }) => type !== "text");
    draft.type(next.original.text);
    draft.change({ attachments: blocks.map(uploads.attachmentOfBlock) });
  }
  showProblem("");
  if (draft.error) showError(draft.error);
  draft.error = null;
  showDraft();
  if (sending.wasCutOff(draft)) deliver(draft.sending);
}

/**
 * Draws the box. `next` has `offered`, which says whether to show it, and the `refusal` to show in its place.
 * With `showsUnsent`, a draft that can no longer be sent is shown for copying.
 * It also has `running`, `stop()`, `pool`, `commands`, and the last turn of the `branch` that is shown.
 */
export function show(next = state) {
  state = next;
  const { offered, running, refusal = "", showsUnsent, pool, branch } = state;
  const focused = document.activeElement;
  if (branch && !draft.isEmpty && draft.branch !== branch) draft.change({ branch });
  form.hidden = !offered;
  stop.hidden = !running;
  interrupt.hidden = !running || draft.isEmpty || Boolean(target.original);
  byId("editing").hidden = !target.original;
  send.ariaDisabled = interrupt.ariaDisabled = sending.isInFlight(draft);
  setText(send, !running ? "Send" : target.original ? "Stop and send" : "Queue");
  setText(byId("read-only"), refusal);
  showUnsent(!offered && showsUnsent ? draft.text : "");
  attachments.show(draft.attachments, (attachment) => detach(draft, attachment));
  commands.show(listOf(state.commands ?? pool?.commands));
  if (form.contains(focused) && !focused.checkVisibility()) offered ? focus() : byId("unsent-text").focus();
}

export const hasDraft = () => !draft.isEmpty;

/** Call this when a choice, such as the pool, makes the draft differ from a request that may have arrived. */
export const renewKey = () => draft.renewKey();

/** Moves the focus here from a button. Enter is ignored for a moment, since it may be a repeat of that press. */
export function focus() {
  box.focus();
  isFocusNew = true;
  setTimeout(() => (isFocusNew = false), SETTLE_MILLISECONDS);
}

function showDraft() {
  if (box.value !== draft.text) box.value = draft.text;
  show();
}

function showUnsent(text) {
  byId("unsent").hidden = !text.trim();
  if (byId("unsent-text").value !== text) byId("unsent-text").value = text;
}

function submit(ifRunning) {
  if (!draft.isEmpty && !sending.isInFlight(draft)) deliver({ text: draft.text, ifRunning });
}

async function deliver(request) {
  const from = draft;
  showProblem("");
  const sent = sending.send(from, target, request);
  show();
  try {
    const { sessionId, hadArrived } = await sent;
    if (draft === from) afterSending(sessionId);
    if (draft === from && hadArrived) showProblem("Your earlier attempt had arrived, so nothing more was sent.");
  } catch (error) {
    reportFor(from, error);
  }
  showDraft();
}

/** Sending may switch to another draft. What the user has added during the request then moves to that draft. */
function afterSending(sessionId) {
  const left = draft;
  target.sent?.(sessionId);
  if (draft === left) return;
  draft.type(draft.text + left.text);
  draft.change({ attachments: [...draft.attachments, ...left.attachments] });
  left.discard();
}

/** An error belongs to its draft. If the user has gone to another session, it is shown when they come back. */
function reportFor(of, error) {
  if (of === draft) showError(error);
  else of.error = error;
}

async function attach(file) {
  const [to, { sessionId }, attachment] = [draft, target, uploads.attachmentOfFile(file)];
  if (file.type.startsWith("image/") && state.pool?.promptCapabilities.image === false) {
    return showProblem(`"${file.name}" was not attached: this agent takes no images.`);
  }
  to.change({ attachments: [...to.attachments, attachment] });
  uploads.keepContent(attachment).then(() => (to.change(), show()));
  // A file is stored in its session, so that of a new session is uploaded when the prompt is sent.
  const block = sessionId && uploads.blockOf(attachment, sessionId, to.signal);
  show();
  try {
    if (block) Object.assign(attachment, { block: await block, data: undefined });
    to.change();
    show();
  } catch (error) {
    detach(to, attachment);
    reportFor(to, error);
  }
}

function detach(from, attachment) {
  const hadFocus = byId("attachments").contains(document.activeElement);
  uploads.cancelUpload(attachment);
  from.change({ attachments: from.attachments.filter((each) => each !== attachment) });
  show();
  if (hadFocus) focus();
}

function cancelEdit() {
  if (!target.cancel) return;
  draft.discard();
  target.cancel();
  focus();
}

attachments.onFiles((files) => {
  showProblem("");
  files.forEach(attach);
});
box.oninput = () => {
  isFocusNew = false;
  draft.type(box.value);
  showProblem("");
  show();
};
box.onkeydown = (event) => {
  if (commands.handleKey(event)) return event.preventDefault();
  if (event.key === "Escape" && !event.isComposing) cancelEdit();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat && !isFocusNew) submit("queue");
};
form.onsubmit = (event) => {
  event.preventDefault();
  submit("queue");
};
ignoreDoubleClicks(form);
interrupt.onclick = () => submit("interrupt");
stop.onclick = () => attempt(state.stop);
byId("editing").querySelector("button").onclick = cancelEdit;
copyOnClick(byId("copy-unsent"), byId("unsent-text"));
byId("discard-unsent").onclick = () => {
  draft.discard();
  showDraft();
  byId("scroller").focus({ preventScroll: true });
};
