// Follows one session, or the list of them, over any number of connections.
//
// The cursor moves only when a whole event is handed over, and each connection starts from the cursor.
// So it does not matter where a connection breaks.

import { asRelayError, backoff, isPassing, pause } from "./http.js";
import { createParser } from "eventsource-parser";

const NAMED_EVENTS = new Set(["live", "gap", "reset", "invalid", "end", "removed"]);
const LASTING_MILLISECONDS = 3000;

class Following {
  #http;
  #path;
  #options;
  #events;
  #cursor = null;
  /** Connections in a row that made no progress. */
  #failures = 0;
  #wasDrained = false;
  /** Aborts what is under way: a connection, or the wait before the next. */
  #step = new AbortController();
  #waiting = false;
  #heardAt = Date.now();
  #receivedBytes = 0;

  constructor(http, path, { silence = 40_000, ...options }, cursor = null) {
    this.#cursor = cursor;
    this.#http = http;
    this.#path = path;
    this.#options = { ...options, silence: Math.min(silence, 2 ** 31 - 1) }; // a longer timer fires at once
    this.#events = this.#run();
  }

  [Symbol.asyncIterator]() {
    return this.#events;
  }

  get receivedBytes() {
    return this.#receivedBytes;
  }

  reconnect(delay = 0) {
    this.#interrupt("the connection was cut", delay);
  }

  #interrupt(reason, delay) {
    this.#step.abort({ reason, delay });
  }

  async *#run() {
    const { signal, until } = this.#options;
    const stopListening = this.#listen();
    try {
      while (!signal?.aborted) {
        const step = (this.#step = new AbortController());
        yield { type: "connection", state: "connecting", cursor: this.#cursor };
        const attempt = { cursor: this.#cursor, openedAt: Infinity, retry: 0, drained: false, sawTurnEnd: false };
        let next;
        try {
          if (!(next = yield* this.#connect(step, attempt))) return;
        } catch (caught) {
          next = step.signal.aborted ? step.signal.reason : afterFailure(asRelayError(caught));
        } finally {
          step.abort();
        }
        if (signal?.aborted) return;
        // The cut came just before `end`. A resumed stream would wait for the next turn.
        if (until === "turn" && attempt.sawTurnEnd) return yield { type: "end", reason: "turn" };
        const delay = Math.round(this.#delayAfter(attempt, next));
        this.#step = new AbortController();
        this.#waiting = true;
        yield { type: "connection", state: "waiting", reason: next.reason, delay };
        await pause(delay, this.#step.signal);
        this.#waiting = false;
      }
    } finally {
      stopListening();
    }
  }

  #delayAfter({ cursor, openedAt, retry, drained }, { delay, atLeast = 0, expired }) {
    const lasted = performance.now() - openedAt >= LASTING_MILLISECONDS;
    if (this.#cursor !== cursor || lasted || (drained && !this.#wasDrained)) this.#failures = 0;
    this.#wasDrained = drained;
    if (delay !== undefined) return delay;
    const failures = this.#failures++;
    return expired && !failures ? 0 : Math.max(backoff(failures), retry, atLeast);
  }

  /** Yields one connection's events. Returns why to connect again, or nothing at the end. */
  async *#connect({ signal }, attempt) {
    const { after, until, wait, last, before, compact, prefix, trace } = this.#options;
    const headers = { Accept: "text/event-stream", ...(this.#cursor && { "Last-Event-ID": this.#cursor }) };
    // With a place to go on from, the last turns have been read already.
    const query = { after, until, wait, last: after ? null : last, before, compact, prefix };
    const response = await this.#watched(this.#http.send(this.#path, { query, headers, signal }));
    if (response.status === 204) {
      // A stream that waits for a turn's end gets this answer only from a closed session.
      const reason = before != null ? "now" : until === "turn" ? "closed" : (until ?? "closed");
      return void (yield { type: "end", reason });
    }
    if (!response.headers.get("Content-Type")?.startsWith("text/event-stream")) {
      return { reason: "the answer was not an event stream" }; // a captive portal, say
    }
    yield { type: "connection", state: "open" };

    attempt.openedAt = performance.now();
    let hadEvent = false;
    let previousName;
    const next = { reason: "the stream closed" };
    const messages = [];
    const parser = createParser({
      onEvent: (message) => messages.push(message),
      onRetry: (retry) => messages.push({ retry }),
      onComment: (comment) => messages.push({ comment }),
    });
    const reader = response.body.getReader();
    const decoder = new TextDecoder();
    for (let read; !(read = await this.#watched(reader.read())).done;) {
      this.#receivedBytes += read.value.length;
      parser.feed(decoder.decode(read.value, { stream: true }));
      for (const message of messages.splice(0)) {
        signal.throwIfAborted();
        trace?.(message);
        // A `retry` after the events means that the replica is draining.
        if (message.retry !== undefined) [attempt.retry, attempt.drained] = [message.retry, hadEvent];
        if (message.comment && message.comment !== "heartbeat") next.reason = message.comment;
        if (message.data === undefined) continue;
        const event = eventOf(message, previousName === "turn_end");
        previousName = message.event;
        if (event?.type === "end" && event.reason === "token_expired") {
          this.#http.forgetToken();
          return { reason: "the token expired", expired: true };
        }
        hadEvent = true;
        this.#cursor = message.id ?? this.#cursor;
        if (!event) continue;
        if (event.endsTurn) attempt.sawTurnEnd = true;
        yield event;
        if (event.type === "end") return;
      }
    }
    return next;
  }

  /** The watchdog. It runs only while we wait for the network, so a slow consumer does not set it off. */
  async #watched(promise) {
    const timer = setTimeout(() => this.#interrupt("the relay went silent"), this.#options.silence);
    try {
      return await promise;
    } catch (error) {
      throw error instanceof TypeError ? asRelayError(error, "the connection broke") : error;
    } finally {
      clearTimeout(timer);
      this.#heardAt = Date.now();
    }
  }

  #listen() {
    const { signal, silence } = this.#options;
    // Timers stand still while a device sleeps, but the date does not.
    const wake = () => {
      if (globalThis.document?.hidden) return;
      if (this.#waiting || Date.now() - this.#heardAt > silence / 2) this.#interrupt("the page woke", 0);
    };
    const listeners = [
      [signal, "abort", () => this.#interrupt("stopped")],
      [globalThis, "offline", () => this.#waiting || this.#interrupt("the network is down")],
      [globalThis, "online", () => this.#interrupt("the network is back", 0)],
      [globalThis, "pageshow", wake],
      [globalThis.document, "visibilitychange", wake],
    ];
    for (const [target, name, listener] of listeners) target?.addEventListener?.(name, listener);
    return () =>
      listeners.forEach(([target, name, listener]) => target?.removeEventListener?.(name, listener));
  }
}

function afterFailure(error) {
  if (!isPassing(error)) throw error;
  return { reason: error.message, atLeast: error.retryAfter * 1000 };
}

function eventOf({ id, event, data }, endsTurn) {
  if (event === undefined) return { type: "frame", id, offset: offsetOf(id), frame: JSON.parse(data), endsTurn };
  if (event === "session") return { type: "session", id, session: JSON.parse(data) };
  return NAMED_EVENTS.has(event) ? { ...JSON.parse(data), ...(id && { id }) } : null;
}

/** An id is an offset, or for a crowded millisecond of a bare session, a Redis entry ID. */
function offsetOf(id) {
  const [first, sequence] = id.split("-").map(Number);
  return sequence === undefined ? first : first * 1000 + Math.min(sequence, 999);
}

export { Following };
