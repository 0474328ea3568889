// The open session: follows it, folds its events into a conversation, and draws that.

import { emptyConversation, reduce } from "../client.js";
import { allowed, explain, relay } from "./access.js";
import * as composer from "./composer.js";
import { asText, byId, setText } from "./dom.js";
import { History, TURNS_AT_A_TIME } from "./history.js";
import { paced } from "./pacing.js";
import * as sessions from "./sessions.js";
import * as transcript from "./transcript.js";
import * as wire from "./wire.js";

const CUT_MILLISECONDS = 2000;
const HIDDEN_MILLISECONDS = 10_000;
const WAIT_SECONDS = 3600;
const ENDS = new Map([
  ["closed", ["Closed", "This session is closed."]],
  ["deleted", ["Deleted", "This session has been deleted."]],
  ["expired", ["Expired", "This session has expired."]],
  ["not_found", ["Not found", "There is no such session."]],
]);

export class OpenSession {
  #conversation = emptyConversation;
  #history;
  #loaded = false;
  #wasReset = false;
  #missing = false;
  #stopping = false;
  #ended = null;
  #connection = { tone: "warning", label: "Connecting" };
  #following;
  #reading = new AbortController();
  #open = new AbortController();
  #drawSoon = paced(() => this.#draw());

  constructor(sessionId) {
    this.sessionId = sessionId;
    this.#history = new History(sessionId);
    transcript.clear();
    wire.clear();
    composer.writeTo(this);
    byId("cut").onclick = () => this.#following?.reconnect(CUT_MILLISECONDS);
    byId("earlier").onclick = () => this.#loadEarlier();
    this.#restWhileHidden();
    this.#follow();
    this.#draw();
  }

  close() {
    this.#open.abort();
    this.#reading.abort();
  }

  async send(text, idempotencyKey) {
    transcript.toEnd();
    await relay.prompt(this.sessionId, text, { idempotencyKey });
  }

  async stop() {
    await relay.cancel(this.sessionId, { turn: this.#conversation.turn });
  }

  #reply = (id, result) => {
    // The button is about to go, and the keyboard's place would go with it.
    byId("scroller").focus({ preventScroll: true });
    return composer.attempt(() => relay.reply(this.sessionId, id, result));
  };

  async #follow() {
    const { signal } = (this.#reading = new AbortController());
    const wait = this.#missing ? WAIT_SECONDS : undefined;
    const options = { after: this.#conversation.cursor, last: TURNS_AT_A_TIME, compact: true, wait };
    try {
      this.#following = relay.follow(this.sessionId, { ...options, signal, trace: wire.add });
      for await (const event of this.#following) if (!signal.aborted) this.#take(event);
    } catch (error) {
      if (error.code === "not_found" && !this.#missing && !this.#loaded) {
        this.#missing = true;
        return this.#follow();
      }
      this.#end(ENDS.get(error.code) ?? ["Disconnected", explain(error)]);
    }
  }

  #take(event) {
    const before = this.#conversation;
    this.#conversation = reduce(before, event);
    this.#history.note(event);
    if (event.type === "connection") {
      wire.addConnection(event);
      if (event.state === "waiting") this.#connection = { tone: "danger", label: "Reconnecting" };
      if (event.state === "open" && this.#missing) this.#connection = { tone: "warning", label: "Waiting" };
    } else if (event.type === "live") {
      this.#connection = { tone: "good", label: "Live" };
      if (!this.#loaded) this.#history.begin(this.#conversation, this.#wasReset);
      [this.#loaded, this.#missing] = [true, false];
    } else if (event.type === "reset") {
      [this.#history, this.#loaded, this.#wasReset] = [new History(this.sessionId), false, true];
      transcript.clear();
    } else if (event.type === "end") {
      this.#end(ENDS.get(event.reason) ?? ["Ended", `The stream ended: ${event.reason}.`]);
    }
    const { running, pending } = this.#conversation;
    const changed = running !== before.running || pending.length !== before.pending.length;
    if (this.#loaded && changed) sessions.refreshSoon();
    this.#stopping = running && (this.#stopping || event.frame?.method === "session/cancel");
    this.#drawSoon();
  }

  #end([label, text]) {
    this.#ended = text;
    this.#connection = { tone: "", label };
    this.#drawSoon();
  }

  /** Over HTTP/1.1 a browser has six connections to a host, so a seventh tab would not even load. */
  #restWhileHidden() {
    let timer;
    const { signal } = this.#open;
    const changed = () => {
      clearTimeout(timer);
      if (document.hidden) timer = setTimeout(() => this.#reading.abort(), HIDDEN_MILLISECONDS);
      else if (this.#reading.signal.aborted && !this.#ended) this.#follow();
    };
    document.addEventListener("visibilitychange", changed, { signal });
    changed();
  }

  async #loadEarlier() {
    const button = byId("earlier");
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = true;
    await composer.attempt(() => this.#history.loadMore(this.#open.signal));
    button.ariaDisabled = false;
    transcript.keepingPlace(() => this.#draw());
  }

  #draw() {
    if (this.#open.signal.aborted) return;
    const { items, plan, info, running, pending } = this.#conversation;
    const mayPrompt = allowed().prompt;
    const title = asText(info.session_info_update?.title);
    document.title = `${title || this.sessionId} · acp-relay`;
    setText(byId("title"), title || this.sessionId);
    setText(byId("subtitle"), title && this.sessionId);
    setText(byId("connection"), this.#connection.label);
    byId("connection").className = `pill ${this.#connection.tone}`;
    setText(
      byId("banner"),
      this.#wasReset ? "The log no longer matched this page, so it was read again from its start." : "",
    );
    setText(byId("activity"), this.#activity());
    byId("scroller").dataset.state =
      !this.#loaded || this.#ended ? "" : pending.length ? "asking" : running ? "running" : "idle";
    byId("cut").disabled = Boolean(this.#ended);
    byId("earlier").hidden = !this.#history.hasMore;
    // Drawing history as it comes would only slow it down.
    if (this.#loaded) {
      transcript.showItems(this.#history.before(items), mayPrompt ? this.#reply : null);
      transcript.showPlan(plan);
    }
    const refusal = mayPrompt || this.#ended ? "" : "This token can read, but not send.";
    composer.show({
      offered: mayPrompt && !this.#ended && !this.#missing,
      running: running && this.#loaded,
      refusal,
    });
  }

  #activity() {
    const { items, running, pending } = this.#conversation;
    if (this.#ended) return this.#ended;
    if (this.#missing) return "This session does not exist yet. It will appear here with its first frame.";
    if (!this.#loaded) return "Loading";
    if (this.#stopping) return "Stopping";
    if (pending.length) return "The agent is waiting for an answer";
    if (running) return items.at(-1)?.prompt ? "Waiting for the agent" : "Working";
    return items.length ? "" : "Nothing has been said yet.";
  }
}
