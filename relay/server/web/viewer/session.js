// The page of an open session. It draws the state of the session's stream, and carries out the user's actions.

import { emptyConversation } from "../client.js";
import { allowed, relay } from "./access.js";
import { choicesOfSession } from "./choices.js";
import * as composer from "./composer.js";
import { showContextUsage, showOlderBranch, showPlan, showQueue } from "./dock.js";
import { asText, byId, joinWithDots, setText } from "./dom.js";
import { draftNamed } from "./drafts.js";
import { showHeading } from "./heading.js";
import { Navigation, viewInAddress } from "./navigation.js";
import { showOptions } from "./options.js";
import { throttled } from "./pacing.js";
import { addressOf, on } from "./page.js";
import { poolNamed } from "./pools.js";
import { attempt, showProblem } from "./problems.js";
import { Prompter } from "./prompter.js";
import * as rawStream from "./raw-stream.js";
import * as sessionList from "./session-list.js";
import { SessionStream } from "./session-stream.js";
import { isShare, mayShare, openSharing } from "./sharing.js";
import * as transcript from "./transcript.js";

const CUT_MILLISECONDS = 2000;
const UNSAVED = "Your choice is not stored yet. It will be stored before your next message.";
const SHARE_ENDS = new Map([
  ["closed", "This is a shared copy of a chat. It cannot be continued."],
  ["deleted", "This link has been revoked."],
]);

export class OpenSession {
  #id;
  #navigate;
  #stream;
  #prompter;
  #navigation;
  #open = new AbortController();
  #drawSoon = throttled(() => this.#navigation.redraw());

  constructor(sessionId, navigate) {
    [this.#id, this.#navigate] = [sessionId, navigate];
    transcript.clear();
    rawStream.clear();
    const edit = history.state?.edit;
    const isEditing = edit && !draftNamed(`${sessionId} ${edit.turn}`).isEmpty;
    const draft = draftNamed(sessionId);
    this.#stream = new SessionStream(sessionId, viewInAddress(isEditing || draft.isEmpty ? null : draft.branch), {
      onChange: this.#drawSoon,
      // A draft was written for the branch that is shown, so somebody else's prompt does not move the page.
      leavesBranchFor: (event) => this.#prompter.wants(event) ?? !composer.hasDraft(),
      signal: this.#open.signal,
    });
    this.#prompter = new Prompter(sessionId, this.#stream);
    this.#navigation = new Navigation(this.#stream, () => this.#draw(), this.#open.signal);
    if (isEditing) this.#actions.edit(edit.turn, edit.parent, { text: "", content: [] });
    else this.#compose();
    byId("cut").onclick = () => this.#stream.cut(CUT_MILLISECONDS);
    on("change", this.#drawSoon, this.#open.signal);
    on("recovery", () => this.#choices.areUnsaved && attempt(() => this.#choices.save()), this.#open.signal);
    this.#draw();
  }

  /** The session, while its stream is being followed. */
  get followedSession() {
    return this.#stream.path && !this.#stream.end ? this.#id : null;
  }

  close() {
    this.#open.abort();
    byId("no-pool").hidden = true;
  }

  /** Called when the user has renewed the token. */
  resume() {
    showProblem("");
    this.#stream.resume();
  }

  get #choices() {
    return choicesOfSession(this.#id);
  }

  #setTarget(fields) {
    const { options, prepare } = this.#prompter;
    const prompt = (_, ...request) => this.#prompt(...request);
    composer.setTarget({ name: this.#id, sessionId: this.#id, options, prepare, prompt, ...fields });
    this.#drawSoon();
  }

  #compose = () => {
    history.replaceState(null, "");
    this.#setTarget({});
  };

  #prompt(prompt, options) {
    this.#navigation.showEnd();
    return this.#prompter.prompt(prompt, options);
  }

  #actions = {
    reply: (id, result) => {
      // The button is about to be removed, and the keyboard's focus would be lost with it.
      byId("scroller").focus({ preventScroll: true });
      return attempt(() => relay.reply(this.#id, id, result));
    },
    edit: (turn, parent, original) => {
      // After a reload, this continues the edit with its draft.
      history.replaceState({ edit: { turn, parent } }, "");
      const options = () => ({ parent, ifRunning: "interrupt" });
      this.#setTarget({ name: `${this.#id} ${turn}`, original, options, sent: this.#compose, cancel: this.#compose });
      composer.focus();
    },
    regenerate: (parent, prompt) => {
      composer.focus();
      const options = { parent, ifRunning: "interrupt", signal: this.#choices.signal };
      attempt(() => this.#prompter.prepare().then(() => this.#prompt(prompt, options)));
    },
    unqueue: (queued) => attempt(() => this.#prompter.unqueue(queued)),
  };

  #stop = (turn) =>
    relay.cancel(this.#id, { turn }).catch((error) => {
      if (error.code !== "turn_ended") throw error; // That is what the user wanted.
    });

  #choose = (id, value) => {
    this.#choices.set(id, value);
    attempt(() => this.#choices.save());
  };

  /** Without `given`, this takes the user's feedback back. */
  #rate = (turn, given) =>
    attempt(async () => {
      const subject = allowed().subject || null;
      if (given) await relay.giveFeedback(this.#id, turn, given.rating, { comment: given.comment });
      else await relay.removeFeedback(this.#id, turn);
      this.#stream.path?.setFeedback(turn, subject, given);
      this.#navigation.redraw();
    });

  #rename = (title) =>
    attempt(async () => sessionList.applyChange(this.#id, await relay.updateSession(this.#id, { title })));

  #share = () => openSharing(this.#id, this.#stream.path.lastTurn, this.#open.signal);

  #delete = () =>
    attempt(async () => {
      await relay.deleteSession(this.#id);
      sessionList.applyChange(this.#id, null);
      if (!this.#open.signal.aborted) this.#navigate(addressOf(null));
    });

  #switchTo = (sibling, fork) => {
    this.#prompter.notePick();
    this.#navigation.switchTo(sibling, fork);
  };

  #draw() {
    // A closed session's stream has ended, so only the list shows that the session has been deleted.
    if (sessionList.watched.removed && this.#stream.end?.code === "closed") this.#stream.finish("deleted");
    const { path, end, isMissing, warning, status } = this.#stream;
    const { plan, info, running, pending, turn } = path?.conversation ?? emptyConversation;
    const session = sessionList.watched.document ?? {};
    const { title, agent, config, queued = [] } = session;
    const refusal = this.#refusal();
    // An expired token does not hide the controls, because the user can keep typing and enter a new one.
    const isOver = isMissing || this.#isShare || (end && end.code !== "unauthorized");
    const actions = refusal || isOver ? null : this.#actions;
    const exists = path && (!end || ["closed", "unauthorized"].includes(end.code));
    const mayWrite = exists && !refusal;
    const isOnOlderBranch = exists && !path.isLatest;
    const name = title?.trim() || asText(info.session_info_update?.title);
    showHeading({
      title: name || this.#id,
      subtitle: this.#isShare ? "Shared copy" : joinWithDots(name && this.#id, agent),
      rename: mayWrite && this.#rename,
      remove: exists && allowed().delete && this.#delete,
      share: mayWrite && path.lastTurn && mayShare(this.#id) && this.#share,
    });
    setText(byId("connection"), status.label);
    byId("connection").className = `pill ${status.tone}`;
    rawStream.showStatus(status);
    setText(byId("banner"), warning);
    setText(byId("activity"), this.#activity());
    byId("scroller").dataset.state =
      status.tone !== "good" ? "" : pending.length ? "asking" : running ? "running" : "idle";
    byId("cut").disabled = Boolean(end);
    byId("earlier").hidden = !exists || !path.hasEarlier;
    const rate = mayWrite && !this.#isShare && this.#rate;
    transcript.showItems(path?.itemsToDraw ?? [], { path, actions, rate, switchTo: exists && this.#switchTo });
    showPlan(plan, running);
    showOlderBranch(isOnOlderBranch && { ...session, canSend: Boolean(actions) }, () => this.#switchTo());
    showQueue(isOver ? [] : queued, actions?.unqueue);
    const { values, areUnsaved } = this.#choices;
    showOptions(poolNamed(agent), { ...config, ...values }, this.#choose, areUnsaved ? UNSAVED : "");
    showContextUsage(info.usage_update);
    // The prompt box stays, since the user's own program may publish an answer. An open request needs the room.
    byId("no-pool").hidden = !sessionList.watched.document || Boolean(agent) || pending.length > 0;
    composer.show({
      offered: Boolean(actions),
      refusal: isOver ? "" : refusal,
      showsUnsent: end?.code !== "forbidden",
      branch: path?.lastTurn,
      running: isOnOlderBranch ? session.running : running,
      stop: () => this.#stop(isOnOlderBranch ? session.turn : turn),
      pool: poolNamed(agent),
      commands: info.available_commands_update?.availableCommands,
    });
  }

  get #isShare() {
    return isShare(sessionList.watched.document ?? { sessionId: this.#id, closed: true });
  }

  #refusal() {
    const { prompt, agents } = allowed();
    const agent = sessionList.watched.document?.agent;
    if (!prompt) return "This token can read, but not send.";
    return agent && agents && !agents.includes(agent) ? `This token does not cover the agent "${agent}".` : "";
  }

  #activity() {
    const { path, end, loadError, status, isMissing, isStopping } = this.#stream;
    if (end) return (this.#isShare && SHARE_ENDS.get(end.code)) || end.text;
    if (loadError) return loadError;
    if (status.tone === "danger") return "Waiting for the relay";
    if (isMissing) return "This session does not exist yet. It will appear here with its first frame.";
    if (!path) return "Loading";
    const { items, running, pending } = path.conversation;
    if (isStopping) return "Stopping";
    if (pending.length) return "The agent is waiting for an answer";
    if (running) return items.at(-1)?.prompt ? "Waiting for the agent" : "Working";
    return items.length ? "" : "Nothing has been said yet.";
  }
}
