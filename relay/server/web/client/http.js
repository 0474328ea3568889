// One request to a relay: its address, its token, and what a refusal means.

class RelayError extends Error {
  constructor(code, message, { status = 0, retryAfter = null, cause } = {}) {
    super(message, { cause });
    this.name = "RelayError";
    this.code = code;
    this.status = status;
    this.retryAfter = retryAfter;
  }
}

class Http {
  #base;
  #source;
  #credentials;
  #token;

  constructor(url, { token, credentials } = {}) {
    this.#base = new URL(url, globalThis.location?.href);
    if (!/^https?:$/.test(this.#base.protocol))
      throw new TypeError("a relay's URL starts with http:// or https://");
    this.#base.pathname = this.#base.pathname.replace(/\/*$/, "/");
    this.#source = token;
    this.#credentials = credentials;
  }

  /** The absolute form of a path that the relay has given. */
  resolve(path) {
    return new URL(path.replace(/^\//, ""), this.#base).href;
  }

  /** The next request asks the token function again. */
  forgetToken() {
    this.#token = undefined;
  }

  /** A successful response. A token that was kept from before and is refused now gets one replacement. */
  async send(path, { query = {}, headers, signal, ...init }) {
    const url = new URL(path, this.#base);
    for (const [name, value] of Object.entries(query)) {
      if (value != null) url.searchParams.set(name, value instanceof Date ? value.toISOString() : value);
    }
    const renewable = typeof this.#source === "function";
    for (let fresh = !renewable || !this.#token; ; fresh = true) {
      this.#token ||= renewable ? await unlessAborted(this.#source(), signal) : this.#source;
      const response = await fetch(url, {
        ...init,
        headers: { ...headers, ...authorization(this.#token) },
        credentials: this.#credentials,
        // Browsers' caches make a second request for a URL wait for the first.
        cache: "no-store",
        signal,
      }).catch((error) => {
        throw asRelayError(error, "the relay cannot be reached");
      });
      if (response.ok) return response;
      const error = await refusal(response);
      if (error.status === 401) this.forgetToken();
      if (error.status !== 401 || fresh) throw error;
    }
  }
}

function authorization(token) {
  if (!token) return {};
  // Otherwise fetch would throw the same error as for a network that is down.
  if (typeof token !== "string" || !/^[!-~]+$/.test(token.trim())) {
    throw new RelayError("unauthorized", "a token is a string of ASCII with no spaces");
  }
  return { Authorization: `Bearer ${token.trim()}` };
}

async function refusal(response) {
  const { status, headers } = response;
  const problem = await response.json().catch(() => null);
  const details = { status, retryAfter: Number(headers.get("Retry-After")) || null };
  if (typeof problem?.code === "string") return new RelayError(problem.code, problem.detail, details);
  return new RelayError(
    status >= 500 ? "unavailable" : "unexpected",
    `the server answered ${status}`,
    details,
  );
}

function asRelayError(error, message = error?.message) {
  return error instanceof RelayError ? error : new RelayError("unreachable", message, { cause: error });
}

/** Whether the same request may succeed later. */
function isPassing({ code, status }) {
  return code === "unreachable" || status === 408 || status === 429 || status >= 500;
}

function sessionPath(sessionId, rest = "") {
  if (typeof sessionId !== "string" || /^\.{0,2}$/.test(sessionId)) {
    const why = /^\.\.?$/.test(sessionId) ? ': browsers and fetch drop "." and ".." from a path, even escaped' : "";
    throw new RelayError("bad_request", `${JSON.stringify(sessionId)} cannot be a session id in a URL${why}`);
  }
  return `v1/sessions/${encodeURIComponent(sessionId)}${rest}`;
}

/** Milliseconds to wait after so many failures in a row. Jittered, so that clients do not come back together. */
function backoff(failures) {
  return Math.min(500 * 2 ** failures, 15_000) * (0.5 + Math.random() / 2);
}

/** Resolves after the time, or as soon as the signal aborts. */
function pause(milliseconds, signal) {
  let timer;
  return unlessAborted(new Promise((resolve) => (timer = setTimeout(resolve, milliseconds))), signal).catch(
    () => clearTimeout(timer),
  );
}

function unlessAborted(promise, signal) {
  let abort;
  const aborted = new Promise((_, reject) => (abort = () => reject(signal.reason)));
  if (signal?.aborted) abort();
  signal?.addEventListener("abort", abort);
  return Promise.race([aborted, promise]).finally(() => signal?.removeEventListener("abort", abort));
}

/** Not crypto.randomUUID, which a page on plain HTTP lacks. */
function randomKey() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

export { Http, RelayError, asRelayError, backoff, isPassing, pause, randomKey, refusal, sessionPath };
