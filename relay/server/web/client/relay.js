// A relay's routes, as methods.

import { Following } from "./following.js";
import { Http, asRelayError, backoff, isPassing, pause, sessionPath } from "./http.js";

const ATTEMPTS = 5;
const ATTEMPT_MILLISECONDS = 30_000;

class Relay {
  #http;

  constructor(url, options) {
    this.#http = new Http(url, options);
  }

  follow(sessionId, options = {}) {
    return new Following(this.#http, sessionPath(sessionId, "/events"), options);
  }

  async listSessions({ prefix, updatedAfter, limit, cursor, signal } = {}) {
    return this.#call("v1/sessions", { query: { prefix, updatedAfter, limit, cursor }, signal });
  }

  async getSession(sessionId, { signal } = {}) {
    return this.#call(sessionPath(sessionId), { signal });
  }

  async createSession({ sessionId, agent, signal } = {}) {
    let repeated = false;
    try {
      const body = { sessionId: sessionId ?? undefined, agent: agent ?? undefined };
      return await this.#call("v1/sessions", { body, signal, onRepeat: () => (repeated = true) });
    } catch (error) {
      // The attempt whose answer was lost has made it.
      if (repeated && error.code === "exists") return this.getSession(sessionId, { signal });
      throw error;
    }
  }

  async prompt(sessionId, prompt, { idempotencyKey = randomKey(), signal } = {}) {
    const headers = { "Idempotency-Key": idempotencyKey };
    return this.#call(sessionPath(sessionId, "/prompt"), { body: { prompt }, headers, signal });
  }

  async cancel(sessionId, { turn, signal } = {}) {
    // Repeated without a turn, it could hit the next one.
    const attempts = turn ? ATTEMPTS : 1;
    return this.#call(sessionPath(sessionId, "/cancel"), { body: turn ? { turn } : {}, attempts, signal });
  }

  async reply(sessionId, id, result, { signal } = {}) {
    return this.#call(sessionPath(sessionId, "/reply"), { body: { id, result }, signal });
  }

  async #call(path, { body, query, headers, signal, attempts = ATTEMPTS, onRepeat }) {
    const post = body && {
      method: "POST",
      headers: { "Content-Type": "application/json", ...headers },
      body: JSON.stringify(body),
    };
    for (let failures = 0; ; failures++) {
      signal?.throwIfAborted();
      const attempt = new AbortController();
      const giveUp = () => attempt.abort();
      const timer = setTimeout(giveUp, ATTEMPT_MILLISECONDS);
      signal?.addEventListener("abort", giveUp);
      let error;
      try {
        return await (await this.#http.send(path, { ...post, query, signal: attempt.signal })).json();
      } catch (caught) {
        error = asRelayError(caught);
      } finally {
        clearTimeout(timer);
        signal?.removeEventListener("abort", giveUp);
      }
      signal?.throwIfAborted();
      // A rate limit lasts up to a minute, which the user should hear of.
      if (!isPassing(error) || error.status === 429 || failures + 1 >= attempts) throw error;
      onRepeat?.();
      await pause(Math.max(backoff(failures), error.retryAfter * 1000), signal);
    }
  }
}

/** Not crypto.randomUUID, which a page on plain HTTP lacks. */
function randomKey() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

export { Relay };
