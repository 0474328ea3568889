// Keeps one session's path current: loads its turns, follows the log from there, and loads them again when
// the log leaves that path. It also knows the one status of the connection, which every part of the page shows.

import { relay } from "./access.js";
import { isRelayDown } from "./health.js";
import { sleep } from "./pacing.js";
import { emit, on } from "./page.js";
import { loadPath } from "./path.js";
import { describeError } from "./problems.js";
import * as rawStream from "./raw-stream.js";

const HIDDEN_MILLISECONDS = 10_000;
const RETRY_MILLISECONDS = 2000;
const WAIT_SECONDS = 3600;
const CONNECTING = { tone: "warning", label: "Connecting" };
const WAITING = { tone: "warning", label: "Waiting" };
const LIVE = { tone: "good", label: "Live" };
const RECONNECTING = { tone: "danger", label: "Reconnecting" };
const ENDS = new Map([
  ["closed", ["Closed", "This session is closed."]],
  ["deleted", ["Deleted", "This session has been deleted."]],
  ["expired", ["Expired", "This session has expired."]],
  ["not_found", ["Not found", "There is no such session."]],
]);
const RESET = "The log no longer matched this page, so it was read again.";
const TRIMMED = "This session does not have that turn, so its latest turns are shown.";

export class SessionStream {
  path = null;
  /** What `path` was loaded for: its `leaf` and its `anchor`, and whatever else the caller has put there. */
  view = {};
  /** Once the stream has ended for good, this has the reason as a `code`, and as `label` and `text` for the user. */
  end = null;
  /** Why the turns cannot be loaded just now. */
  loadError = "";
  /** Why the page shows something else than the user would expect. It goes when the next turn starts. */
  warning = "";
  isMissing = false;
  isStopping = false;

  #sessionId;
  #onChange;
  #leavesBranchFor;
  #pageSignal;
  #connection = CONNECTING;
  #following = null;
  #controller = new AbortController();
  #nextChange = Promise.withResolvers();
  /** The view that is being loaded, or null. One with no `leaf` is of the latest branch. */
  #wanted;
  /** Whether a request for the stream is under way, and has not yet brought the `live` event. */
  #isCatchingUp = false;
  /** If the last health check found the stream behind: how many bytes it had received by then. */
  #bytesWhenBehind = null;

  /** `leavesBranchFor(event)` says whether to follow a prompt that may be on another branch. */
  constructor(sessionId, view, { onChange, leavesBranchFor, signal }) {
    [this.#sessionId, this.#wanted, this.#pageSignal] = [sessionId, view, signal];
    [this.#onChange, this.#leavesBranchFor] = [onChange, leavesBranchFor];
    signal.addEventListener("abort", () => (this.#controller.abort(), this.#changed()));
    on("recovery", () => this.#reconnect(), signal);
    on("healthy", (document) => this.#checkAgainst(document), signal);
    this.#disconnectWhileHidden(signal);
    this.resume();
  }

  /** The `label` of the connection's state, and its `tone`. */
  get status() {
    if (this.end) return { tone: "", label: this.end.label };
    return isRelayDown ? RECONNECTING : this.#connection;
  }

  /** Loads another branch, as `loadPath` takes it. */
  show(view) {
    [this.#wanted, this.warning] = [view, ""];
    this.resume();
  }

  /** Resolves to the path once a branch that was asked for has loaded, so that no prompt goes to the wrong one. */
  async chosenPath() {
    while (this.#wanted?.leaf) {
      if (this.end || this.#pageSignal.aborted) throw new Error("nothing was sent, because the branch had not loaded");
      await this.#nextChange.promise;
    }
    return this.#wanted ? null : this.path;
  }

  cut(milliseconds) {
    this.#following?.reconnect(milliseconds);
  }

  async resume() {
    this.#controller.abort();
    if (this.#pageSignal.aborted) return;
    if (!ENDS.has(this.end?.code)) this.end = null;
    const { signal } = (this.#controller = new AbortController());
    while (!signal.aborted) {
      [this.#following, this.#isCatchingUp] = [null, false];
      try {
        await (this.#wanted ? this.#load(signal) : this.#follow(signal));
      } catch (error) {
        if (signal.aborted) return;
        const isRetryable = error.code === "unreachable" || error.status === 429 || error.status >= 500;
        if (!isRetryable) return this.finish(error.code, describeError(error));
        [this.#connection, this.loadError] = [RECONNECTING, describeError(error)];
        this.#changed();
        await sleep(RETRY_MILLISECONDS);
      }
    }
  }

  finish(code, otherwise = `The stream ended: ${code}.`) {
    const [label, text] = ENDS.get(code) ?? ["Disconnected", otherwise];
    [this.#connection, this.end] = [CONNECTING, { code, label, text }];
    if (code === "deleted" || code === "forbidden") {
      this.path = null; // What the user may no longer read does not stay in view.
      rawStream.clear();
    }
    if (ENDS.has(code)) this.path?.markEnded();
    this.#controller.abort();
    this.#changed();
  }

  #changed() {
    this.#nextChange.resolve();
    this.#nextChange = Promise.withResolvers();
    this.#onChange();
  }

  async #load(signal) {
    const view = this.#wanted;
    try {
      const [path, page] = await loadPath(this.#sessionId, view, signal);
      signal.throwIfAborted();
      rawStream.addTurns(page);
      [this.path, this.view, this.#wanted] = [path, view, null];
      [this.isMissing, this.isStopping, this.loadError] = [false, false, ""];
      this.#changed();
    } catch (error) {
      signal.throwIfAborted();
      if (error.code === "unknown_turn" && view.leaf) [this.#wanted, this.warning] = [{}, TRIMMED];
      else if (error.code === "not_found" && !this.path) await this.#awaitSession(signal);
      else throw error;
    }
  }

  async #awaitSession(signal) {
    [this.#connection, this.isMissing, this.end] = [WAITING, true, null];
    this.#changed();
    for await (const event of relay.follow(this.#sessionId, { after: "now", wait: WAIT_SECONDS, signal })) {
      if (event.type === "end" && event.reason === "not_found") this.finish(event.reason);
      if (event.type !== "connection") break;
    }
  }

  async #follow(signal) {
    const { path } = this;
    const following = relay.follow(this.#sessionId, { after: path.conversation.cursor, signal, trace: rawStream.add });
    this.#following = following;
    for await (const event of following) {
      if (signal.aborted) return;
      const wasRunning = path.conversation.running;
      if (event.type === "connection") [this.#isCatchingUp, this.#bytesWhenBehind] = [event.state !== "waiting", null];
      if (event.type === "live") this.#isCatchingUp = false;
      if (event.type === "reset") return void ([this.#wanted, this.warning] = [{}, RESET]);
      if (!path.apply(event)) {
        this.#wanted = this.#leavesBranchFor(event) || !path.lastTurn ? {} : { leaf: path.lastTurn };
        return;
      }
      const { running } = path.conversation;
      if (running && !wasRunning) this.warning = "";
      this.isStopping = running && (this.isStopping || event.frame?.method === "session/cancel");
      if (event.type === "connection") rawStream.addConnection(event);
      if (event.state === "waiting") this.#connection = RECONNECTING;
      if (event.type === "live") this.#connection = LIVE;
      if (event.type === "end") this.finish(event.reason);
      this.#changed();
    }
  }

  /** A connection that has lived through an outage may be dead, and nothing but silence would show that. */
  #reconnect() {
    if (this.end || this.#controller.signal.aborted) return;
    if (this.#connection === LIVE) this.#connection = RECONNECTING;
    if (this.#following) this.#following.reconnect();
    else this.resume();
  }

  /** A connection can die while new ones work. It is then behind the log, and gets no byte between two health checks. */
  #checkAgainst({ sessionId, offset }) {
    if (sessionId !== this.#sessionId || !this.#following || this.end) return;
    const isBehind = this.#connection === LIVE && offset > Number(this.path.conversation.cursor);
    const { receivedBytes } = this.#following;
    const isDead = receivedBytes === this.#bytesWhenBehind;
    this.#bytesWhenBehind = !isDead && (isBehind || this.#isCatchingUp) ? receivedBytes : null;
    if (isDead) emit("recovery");
  }

  /** Over HTTP/1.1 a browser has six connections to a host, so a seventh tab would not even load. */
  #disconnectWhileHidden(signal) {
    let timer;
    const disconnect = () => {
      this.#controller.abort();
      this.#connection = CONNECTING;
      this.#changed();
    };
    const changed = () => {
      clearTimeout(timer);
      if (document.hidden) timer = setTimeout(disconnect, HIDDEN_MILLISECONDS);
      else if (this.#controller.signal.aborted && !this.end) this.resume();
    };
    document.addEventListener("visibilitychange", changed, { signal });
    changed();
  }
}
