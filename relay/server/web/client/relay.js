// A relay's routes, as methods.

import { Following } from "./following.js";
import { Http, RelayError, asRelayError, backoff, isPassing, pause, randomKey, sessionPath } from "./http.js";

const ATTEMPTS = 5;
const ATTEMPT_MILLISECONDS = 30_000;
const SLOWEST_BYTES_PER_MILLISECOND = 16;
const FILE_URL = /(?:^|\/)(v1\/sessions\/[^/?#]+\/files\/[0-9a-f]{32})(?:[?#]|$)/;

class Relay {
  #http;

  constructor(url, options) {
    this.#http = new Http(url, options);
  }

  follow(sessionId, options = {}) {
    return new Following(this.#http, sessionPath(sessionId, "/events"), options);
  }

  followSessions({ prefix, after, signal, silence } = {}) {
    return new Following(this.#http, "v1/sessions", { prefix, signal, silence }, after);
  }

  async listSessions({ q, prefix, updatedAfter, limit, cursor, signal } = {}) {
    return this.#call("v1/sessions", { query: { q, prefix, updatedAfter, limit, cursor }, signal });
  }

  async *searchSessions(words, { prefix, signal } = {}) {
    let page = { next: "" };
    while (page.next !== null) {
      page = await this.listSessions({ q: words, prefix, cursor: page.next, signal });
      yield* page.sessions;
    }
  }

  async listAgents({ signal } = {}) {
    return this.#call("v1/agents", { signal });
  }

  async getSession(sessionId, { signal } = {}) {
    return this.#call(sessionPath(sessionId), { signal });
  }

  async createSession({ sessionId, agent, title, metadata, config, signal } = {}) {
    let repeated = false;
    try {
      const body = { sessionId: sessionId ?? undefined, agent: agent ?? undefined, title, metadata, config };
      return await this.#call("v1/sessions", { body, signal, onRepeat: () => (repeated = true) });
    } catch (error) {
      // The attempt whose answer was lost has made it.
      if (repeated && error.code === "exists") return this.getSession(sessionId, { signal });
      throw error;
    }
  }

  async updateSession(sessionId, patch, { signal } = {}) {
    return this.#call(sessionPath(sessionId), { method: "PATCH", body: patch, signal });
  }

  async deleteSession(sessionId, { signal } = {}) {
    await this.#call(sessionPath(sessionId), { method: "DELETE", signal });
  }

  async deleteSessions(prefix, { signal } = {}) {
    let [deleted, step] = [0, { complete: false }];
    while (!step.complete) {
      step = await this.#call("v1/sessions", { method: "DELETE", query: { prefix, cursor: step.next }, signal });
      deleted += step.deleted;
    }
    return deleted;
  }

  async exportSessions(prefix, { signal } = {}) {
    return (await this.#http.send("v1/export", { query: { prefix }, signal })).body;
  }

  async copySession(sessionId, { newId, leaf, closed, signal } = {}) {
    // Repeated without an id, it could make a second copy that nobody knows of.
    const [body, attempts] = [{ sessionId: newId, leaf, closed }, newId ? ATTEMPTS : 1];
    return this.#call(sessionPath(sessionId, "/copy"), { body, attempts, signal });
  }

  async giveFeedback(sessionId, turn, rating, { comment, signal } = {}) {
    await this.#call(feedbackPath(sessionId, turn), { method: "PUT", body: { rating, comment }, signal });
  }

  async removeFeedback(sessionId, turn, { signal } = {}) {
    await this.#call(feedbackPath(sessionId, turn), { method: "DELETE", signal });
  }

  async turns(sessionId, { last, before, leaf, signal } = {}) {
    return this.#call(sessionPath(sessionId, "/turns"), { query: { last, before, leaf }, signal });
  }

  async prompt(sessionId, prompt, { parent, ifRunning, meta, idempotencyKey = randomKey(), signal } = {}) {
    const headers = { "Idempotency-Key": idempotencyKey };
    const body = { prompt, parent, ifRunning, _meta: meta };
    return this.#call(sessionPath(sessionId, "/prompt"), { body, headers, signal });
  }

  async unqueue(sessionId, queued, { signal } = {}) {
    // A URL drops "..", and this would then delete the session.
    if (!/^[\w-]+$/.test(queued)) throw new RelayError("not_queued", "that is no queued prompt's id");
    await this.#call(sessionPath(sessionId, `/queue/${queued}`), { method: "DELETE", attempts: 1, signal });
  }

  async cancel(sessionId, { turn, signal } = {}) {
    // Repeated without a turn, it could hit the next one.
    const attempts = turn ? ATTEMPTS : 1;
    return this.#call(sessionPath(sessionId, "/cancel"), { body: turn ? { turn } : {}, attempts, signal });
  }

  async reply(sessionId, id, result, { signal } = {}) {
    return this.#call(sessionPath(sessionId, "/reply"), { body: { id, result }, signal });
  }

  async uploadFile(sessionId, file, { name = file.name, mediaType = file.type, agent, signal } = {}) {
    if (!(file instanceof Blob)) throw new TypeError("a file is a Blob or a File");
    let path = sessionPath(sessionId, "/files");
    if (agent) path = path.replace("v1/sessions", () => `v1/ai-sdk/${encodeURIComponent(agent)}`);
    const headers = { "Content-Type": mediaType || "application/octet-stream" };
    return this.#call(path, { body: file, query: { name }, headers, signal });
  }

  async signedUrl(fileUrl, { signal } = {}) {
    const [, path] = FILE_URL.exec(fileUrl) ?? [];
    if (!path) throw new RelayError("bad_request", "that is not the URL of a session's file");
    const signed = await this.#call(`${path}/signed-url`, { signal });
    return { ...signed, url: this.#http.resolve(signed.url) };
  }

  async #call(path, { body, method = body && "POST", query, headers, signal, attempts = ATTEMPTS, onRepeat }) {
    const isFile = body instanceof Blob;
    const post = body && {
      headers: { "Content-Type": "application/json", ...headers },
      body: isFile ? body : JSON.stringify(body),
    };
    const patience = ATTEMPT_MILLISECONDS + (isFile ? body.size / SLOWEST_BYTES_PER_MILLISECOND : 0);
    for (let failures = 0; ; failures++) {
      signal?.throwIfAborted();
      const attempt = new AbortController();
      const giveUp = () => attempt.abort();
      const timer = setTimeout(giveUp, patience);
      signal?.addEventListener("abort", giveUp);
      let error;
      try {
        const response = await this.#http.send(path, { ...post, method, query, signal: attempt.signal });
        return response.status === 204 ? null : await response.json();
      } catch (caught) {
        error = asRelayError(caught);
      } finally {
        clearTimeout(timer);
        signal?.removeEventListener("abort", giveUp);
      }
      signal?.throwIfAborted();
      // A rate limit lasts up to a minute, which the user should hear of.
      if (!isPassing(error) || error.status === 429 || failures + 1 >= attempts) throw error;
      if (error.code === "no_archive") throw error; // Only the operator can mend that.
      onRepeat?.();
      await pause(Math.max(backoff(failures), error.retryAfter * 1000), signal);
    }
  }
}

function feedbackPath(sessionId, turn) {
  if (!Number.isSafeInteger(turn)) throw new RelayError("bad_request", "a turn's id is a whole number");
  return sessionPath(sessionId, `/turns/${turn}/feedback`);
}

export { Relay };
