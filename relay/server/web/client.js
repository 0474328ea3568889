/*! The JavaScript client of acp-relay (Apache-2.0). client.d.ts describes it. */
// Generated from the folder client/ by scripts/bundle-client.sh. Do not edit.

// client/frames.js
var isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
var objectsIn = (value) => Array.isArray(value) ? value.filter(isObject) : [];
var blocksIn = (content) => objectsIn([content].flat());
var stringOr = (value, fallback) => typeof value === "string" ? value : fallback;
var CLIENT_METHODS = /^(initialize|authenticate|logout|providers\/(list|set|disable)|auth\/log(in|out)|session\/(prompt|cancel|new|load|resume|fork|list|close|delete|set_(mode|model|config_option)))$/;
var ANSWERS = ["outcome", "action", "content", "terminalId", "output", "exitCode", "signal"];
function updateOf({ method, params }) {
  return method === "session/update" && typeof params?.update?.sessionUpdate === "string" ? params.update : null;
}
function childOf({ params }) {
  return params?._meta?.relay?.child === true ? stringOr(params.sessionId, "") : void 0;
}
function announcedBy(update) {
  return update?.sessionUpdate === "subagent_update" && stringOr(update.sessionId, null) || null;
}
function attributed(frame, children) {
  const { method, params } = frame;
  const isClients = method !== "session/cancel" && CLIENT_METHODS.test(stringOr(method, ""));
  if (method === void 0 || isClients || !children.includes(params?.sessionId)) return frame;
  const object = (value) => isObject(value) ? value : {};
  const relay = { ...object(params._meta?.relay), child: true };
  return { ...frame, params: { ...params, _meta: { ...object(params._meta), relay } } };
}
function outcomeOf(frame) {
  const { method, result, error } = frame;
  const update = updateOf(frame);
  if (update?.sessionUpdate === "state_update" && update.state === "idle" && childOf(frame) === void 0) {
    const stopReason = stringOr(update.stopReason, "end_turn");
    return stopReason === "error" ? failure(update.error ?? { message: "The agent failed." }) : { stopReason, error: null };
  }
  if (method !== void 0) return null;
  if (error != null) return failure(error);
  return result?.stopReason === void 0 ? null : { stopReason: stringOr(result.stopReason, "other"), error: null };
}
function failure(error) {
  const message2 = stringOr(error.message, JSON.stringify(error));
  return { stopReason: stringOr(error.data?.reason, "error"), error: { ...isObject(error) && error, message: message2 } };
}
function isAsk({ id, method }) {
  return id !== void 0 && typeof method === "string" && method !== "session/update" && !CLIENT_METHODS.test(method);
}
function isCall({ id, method }) {
  return id != null && method !== "session/cancel" && CLIENT_METHODS.test(stringOr(method, ""));
}
function senderOf({ result, error }) {
  if (error != null || !isObject(result)) return null;
  if (ANSWERS.some((name) => name in result)) return "client";
  return "messageId" in result ? "agent" : null;
}

// client/items.js
var isText = (block) => block?.type === "text" && typeof block.text === "string";
function message(fields, content) {
  const text = content.filter(isText).reduce((all, block) => all ? `${all}

${block.text}` : block.text, "");
  return { ...fields, content, text };
}
function addChunk(items, fields, content) {
  return blocksIn(content).reduce((grown, block) => addBlock(grown, fields, block), items);
}
function addBlock(items, fields, block) {
  const last = items.findLastIndex((item) => item.type !== "update" && item.child === void 0);
  if (fields.type === "user" && echoes(block, items[last])) return items;
  const same = (item) => item?.type === fields.type && item.messageId === fields.messageId && !item.prompt;
  const index = fields.messageId === null ? same(items[last]) ? last : -1 : findInTurn(items, same);
  if (index < 0) return [...items, message(fields, [block])];
  const { content } = items[index];
  const tail = content.at(-1);
  const joins = isText(tail) && isText(block);
  const grown = joins ? content.with(-1, { ...tail, text: tail.text + block.text }) : [...content, block];
  return items.with(index, message(items[index], grown));
}
function echoes(block, item) {
  if (!item?.prompt) return false;
  return isText(block) ? item.text.includes(block.text) : item.content.some(({ type }) => type === block.type);
}
function putMessage(items, fields, content) {
  const { type, messageId } = fields;
  let index = messageId === null ? -1 : items.findLastIndex((i) => i.type === type && i.messageId === messageId);
  if (index < 0 && type === "user")
    index = findInTurn(items, (item) => item.prompt && item.messageId === null);
  if (index < 0) return [...items, message(fields, blocksIn(content))];
  const old = items[index];
  return items.with(
    index,
    message({ ...old, messageId }, content === void 0 ? old.content : blocksIn(content))
  );
}
function putTool(items, key, update, child) {
  const toolCallId = stringOr(update.toolCallId, JSON.stringify(update.toolCallId ?? null));
  const same = (item) => item.type === "tool" && item.toolCallId === toolCallId && item.child === child;
  const starts = update.sessionUpdate === "tool_call";
  let index = starts ? findInTurn(items, same) : items.findLastIndex(same);
  if (starts && ["completed", "failed", "cancelled"].includes(items[index]?.status)) index = -1;
  const blank = {
    type: "tool",
    key,
    toolCallId,
    title: "",
    kind: "other",
    status: "pending",
    content: [],
    locations: [],
    ...child !== void 0 && { child }
  };
  const old = items[index] ?? blank;
  const isChunk = update.sessionUpdate === "tool_call_content_chunk";
  const tool = isChunk ? { ...old, content: [...old.content, ...objectsIn([update.content])] } : withMembers(old, update);
  if (!isChunk) tool.title ||= stringOr(update.name, "");
  return index < 0 ? [...items, tool] : items.with(index, tool);
}
function withMembers(old, update) {
  const tool = { ...old };
  for (const name of ["title", "kind", "status"]) tool[name] = stringOr(update[name], tool[name]);
  for (const name of ["content", "locations"]) if (Array.isArray(update[name])) tool[name] = objectsIn(update[name]);
  for (const name of ["rawInput", "rawOutput"]) if (update[name] != null) tool[name] = update[name];
  return tool;
}
function addAside(items, item) {
  const { sessionUpdate: kind, content: theirs } = item.update;
  const idOf = ({ update }) => stringOr(update.messageId, null);
  const isSame = (each) => each?.update?.sessionUpdate === kind && idOf(each) === idOf(item);
  const index = findInTurn(items, (each) => each.child === item.child && (idOf(item) === null || isSame(each)));
  const last = items[index];
  const ours = last?.update?.content;
  if (!(isSame(last) && kind.endsWith("_chunk") && isText(ours) && isText(theirs))) return [...items, item];
  return items.with(index, { ...last, update: { ...last.update, content: { ...ours, text: ours.text + theirs.text } } });
}
function revise(items, params, { running, turn: runningTurn }, child) {
  const { turn = null, messageId, toolCallId, withdrawn, content } = params ?? {};
  if (withdrawn === true && turn === null && areRanges(params.ranges)) {
    const start2 = running ? items.findLastIndex((item) => item.type === "ending") + 1 : Infinity;
    const isOutput = (item) => ["agent", "thought", "tool", "update"].includes(item.type);
    const isCovered = (key) => params.ranges.some(([first, last]) => first <= key && key <= last);
    return items.filter((item, index) => !(index >= start2 && isOutput(item) && isCovered(Number(item.key))));
  }
  const isOfPrompt = params?.prompt === true;
  if (isOfPrompt && child !== void 0) return items;
  const isOfMessage = isOfPrompt || typeof messageId === "string";
  if (isOfMessage ? withdrawn !== true && content == null : typeof toolCallId !== "string") return items;
  if (turn === null ? !running : !(Number.isInteger(turn) && turn > 0)) return items;
  const start = turn === null ? items.findLastIndex((item) => item.type === "ending") + 1 : items.findLastIndex((item) => Number(item.key) < turn) + 1;
  const ending = items.findIndex((item, index) => index >= start && item.type === "ending");
  if (turn !== null && ![ending < 0 ? runningTurn : items[ending].turn, Number(items[start]?.key)].includes(turn))
    return items;
  const isNamed = (item) => {
    if (isOfPrompt) return item.prompt;
    if (item.child !== child) return false;
    if (!isOfMessage) return item.type === "tool" && item.toolCallId === toolCallId;
    if (item.type !== "update") return ["agent", "thought"].includes(item.type) && item.messageId === messageId;
    return /^agent_(message|thought)(_chunk)?$/.test(item.update.sessionUpdate) && item.update.messageId === messageId;
  };
  const isTarget = (item, index) => index >= start && (ending < 0 || index < ending) && isNamed(item);
  if (isOfPrompt) {
    const first = items.findIndex(isTarget);
    return first < 0 ? items : items.with(first, revisedPrompt(items[first], params));
  }
  if (withdrawn === true && !isOfMessage && params.latest === true) {
    const latest = items.findLastIndex(isTarget);
    return items.filter((_, index) => index !== latest);
  }
  const kinds = /* @__PURE__ */ new Set();
  return items.flatMap((item, index) => {
    if (!isTarget(item, index)) return [item];
    if (withdrawn === true) return [];
    if (item.type === "update") {
      if (kinds.has(item.update.sessionUpdate)) return [];
      kinds.add(item.update.sessionUpdate);
      return [{ ...item, update: { ...item.update, content: blocksIn(content) } }];
    }
    return [isOfMessage ? message(item, blocksIn(content)) : withMembers(item, { ...params, status: null })];
  });
}
function revisedPrompt(item, { withdrawn, content, keepFiles }) {
  const isResult = (block) => objectsIn([block._meta?.toolResult]).length > 0;
  const files = keepFiles === true ? item.content.filter((block) => !isText(block) && !isResult(block)) : [];
  const said = withdrawn === true ? [] : [...blocksIn(content), ...files];
  return message({ ...item, revised: true }, [...item.content.filter(isResult), ...said]);
}
function areRanges(ranges) {
  if (!Array.isArray(ranges) || !ranges.length || !ranges.every((each) => Array.isArray(each) && each.length === 2))
    return false;
  return ranges.flat().every((offset, index, all) => Number.isInteger(offset) && !(offset < all[index - 1]));
}
function findInTurn(items, matches) {
  const index = items.findLastIndex((item) => item.type === "ending" || matches(item));
  return items[index]?.type === "ending" ? -1 : index;
}

// client/conversation.js
var emptyConversation = Object.freeze({
  items: Object.freeze([]),
  plan: Object.freeze([]),
  pending: Object.freeze([]),
  calls: Object.freeze([]),
  info: Object.freeze({}),
  running: false,
  turn: null,
  stopReason: null,
  cursor: null
});
var SPEAKERS = /* @__PURE__ */ new Map([
  ["user_message", "user"],
  ["agent_message", "agent"],
  ["agent_thought", "thought"]
]);
var MAX_CALLS = 64;
var MAX_CHILDREN = 1e3;
var TOOL_UPDATES = /* @__PURE__ */ new Set(["tool_call", "tool_call_update", "tool_call_content_chunk"]);
var INFO_UPDATES = /^(available_commands|config_option|current_mode|session_info|usage)_update$/;
function conversationOf({ turns, offset, plan = [], info = {} }) {
  const items = turns.flatMap((turn) => turn.items);
  const last = turns.at(-1);
  const running = last?.endedAt === null;
  return {
    ...emptyConversation,
    items,
    plan,
    info,
    pending: items.filter((item) => item.open).map((item) => item.request),
    running,
    turn: running ? last.turn : null,
    stopReason: last?.stopReason ?? null,
    cursor: String(offset)
  };
}
function reduce(conversation, event) {
  if (event.id === void 0) return conversation;
  return { ...conversation, ...changesBy(event, conversation), cursor: event.id };
}
function changesBy(event, conversation) {
  const { items } = conversation;
  const { type, id: key } = event;
  switch (type) {
    case "frame": {
      const { children = [] } = conversation;
      const frame = attributed(event.frame, children);
      return { ...changesByFrame({ ...event, frame }, conversation), ...changesByAnnouncement(frame, children) };
    }
    case "live":
      return changesByLive(event, conversation);
    case "gap":
      return { items: [...items, { type, key, after: event.after, through: event.through }], turn: null };
    case "invalid":
      return { items: [...items, { type, key, reason: event.reason }] };
    case "reset":
      return conversation.children ? { ...emptyConversation, children: [] } : emptyConversation;
  }
}
function changesByAnnouncement(frame, children) {
  const child = announcedBy(updateOf(frame));
  const isNew = child !== null && child !== frame.params.sessionId && !children.includes(child);
  return isNew ? { children: [...children, child].slice(-MAX_CHILDREN) } : {};
}
function changesByFrame({ id: key, offset, frame, endsTurn }, conversation) {
  const { items, pending, running, turn, calls = [] } = conversation;
  const update = updateOf(frame);
  const outcome = outcomeOf(frame);
  const start = { running: true, turn: turn ?? offset, stopReason: null };
  const answer = !endsTurn && changesByAnswer(frame, { items, pending, calls });
  if (answer) return answer;
  if (outcome && (endsTurn !== false || !running)) {
    if (!running && items.at(-1)?.type === "ending") return {};
    return {
      items: [...closeRequests(items, () => true), { type: "ending", key, turn, ...outcome }],
      pending: [],
      calls: calls.filter(({ method }) => method !== "session/prompt"),
      running: false,
      turn: null,
      stopReason: outcome.stopReason
    };
  }
  const child = childOf(frame);
  if (update && child !== void 0) {
    const isTool = TOOL_UPDATES.has(update.sessionUpdate);
    return { items: isTool ? putTool(items, key, update, child) : addAside(items, { type: "update", key, update, child }) };
  }
  if (update?.sessionUpdate === "state_update") return update.state === "running" ? start : {};
  if (update) return changesByUpdate(key, update, conversation);
  if (frame.method === "_relay/revision" && !("id" in frame)) return { items: revise(items, frame.params, conversation, child) };
  if (frame.method === "session/prompt") {
    const isRevised = frame.params?._meta?.relay?.revised === true;
    const prompt = message(
      { type: "user", key, messageId: null, prompt: true, ...isRevised && { revised: true } },
      blocksIn(frame.params?.prompt)
    );
    const counts = !running || calls.some((call) => call.ownsTurn);
    return { ...start, items: [...items, prompt], calls: counts ? addCall(calls, frame, !running) : calls };
  }
  if (isAsk(frame)) return { items: [...items, request(key, frame)], pending: [...pending, frame] };
  return { calls: addCall(calls, frame, false) };
}
function changesByAnswer(frame, { items, pending, calls }) {
  if (frame.method !== void 0 || frame.result?.stopReason !== void 0) return null;
  const sender = senderOf(frame);
  const answered = ({ id }) => id === frame.id;
  const call = calls.find((each) => answered(each) && !each.ownsTurn);
  if (call && sender !== "client") return { calls: calls.filter((each) => each !== call) };
  if (sender === "agent" || !pending.some(answered)) return null;
  return { items: closeRequests(items, answered, frame.result), pending: pending.filter((ask) => !answered(ask)) };
}
function addCall(calls, frame, ownsTurn) {
  const { id, method } = frame;
  if (!isCall(frame)) return calls;
  const all = [...calls.filter((call) => call.ownsTurn || call.id !== id), { id, method, ownsTurn }];
  return all.filter((call, place) => call.ownsTurn || place >= all.length - MAX_CALLS);
}
function changesByUpdate(key, update, conversation) {
  const { items, info } = conversation;
  const kind = update.sessionUpdate;
  const type = SPEAKERS.get(kind.replace(/_chunk$/, ""));
  if (type) {
    const grow = kind.endsWith("_chunk") ? addChunk : putMessage;
    const fields = { type, key, messageId: stringOr(update.messageId, null) };
    return { ...startByContent(conversation), items: grow(items, fields, update.content) };
  }
  if (TOOL_UPDATES.has(kind)) return { ...startByContent(conversation), items: putTool(items, key, update) };
  if (kind === "plan") return { plan: planOf(update) };
  if (kind === "plan_update" && update.plan?.type === "items") return { plan: planOf(update.plan) };
  if (kind === "plan_removed") return { plan: [] };
  if (INFO_UPDATES.test(kind)) return { info: { ...info, [kind]: { ...info[kind], ...update } } };
  return { items: [...items, { type: "update", key, update }] };
}
function startByContent({ items, running }) {
  return running || items.findLast((item) => item.type === "ending")?.turn ? {} : { running: true, stopReason: null };
}
function changesByLive({ id, running, pending }, conversation) {
  const among = (asks, ask) => asks.some((each) => each.id === ask.id);
  const unseen = pending.filter((ask) => !among(conversation.pending, ask));
  const items = [
    ...closeRequests(conversation.items, (ask) => !among(pending, ask)),
    ...unseen.map((ask, number) => request(`${id}.${number}`, ask))
  ];
  return { items, pending, running, ...running ? { stopReason: null } : { turn: null } };
}
function planOf({ entries }) {
  return objectsIn(entries).map((entry) => ({
    ...entry,
    content: stringOr(entry.content, ""),
    status: stringOr(entry.status, "pending")
  }));
}
function request(key, frame) {
  return { type: "request", key, request: frame, open: true, result: null };
}
function closeRequests(items, matches, result = null) {
  return items.map((item) => item.open && matches(item.request) ? { ...item, open: false, result } : item);
}

// client/http.js
var RelayError = class extends Error {
  constructor(code, message2, { status = 0, retryAfter = null, cause } = {}) {
    super(message2, { cause });
    this.name = "RelayError";
    this.code = code;
    this.status = status;
    this.retryAfter = retryAfter;
  }
};
var Http = class {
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
    this.#token = void 0;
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
        signal
      }).catch((error2) => {
        throw asRelayError(error2, "the relay cannot be reached");
      });
      if (response.ok) return response;
      const error = await refusal(response);
      if (error.status === 401) this.forgetToken();
      if (error.status !== 401 || fresh) throw error;
    }
  }
};
function authorization(token) {
  if (!token) return {};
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
    details
  );
}
function asRelayError(error, message2 = error?.message) {
  return error instanceof RelayError ? error : new RelayError("unreachable", message2, { cause: error });
}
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
function backoff(failures) {
  return Math.min(500 * 2 ** failures, 15e3) * (0.5 + Math.random() / 2);
}
function pause(milliseconds, signal) {
  let timer;
  return unlessAborted(new Promise((resolve) => timer = setTimeout(resolve, milliseconds)), signal).catch(
    () => clearTimeout(timer)
  );
}
function unlessAborted(promise, signal) {
  let abort;
  const aborted = new Promise((_, reject) => abort = () => reject(signal.reason));
  if (signal?.aborted) abort();
  signal?.addEventListener("abort", abort);
  return Promise.race([aborted, promise]).finally(() => signal?.removeEventListener("abort", abort));
}
function randomKey() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

// node_modules/eventsource-parser/dist/index.js
var ParseError = class extends Error {
  constructor(message2, options) {
    super(message2), this.name = "ParseError", this.type = options.type, this.field = options.field, this.value = options.value, this.line = options.line;
  }
};
var LF = 10;
var CR = 13;
var SPACE = 32;
function noop(_arg) {
}
function createParser(config) {
  if (typeof config == "function")
    throw new TypeError(
      "`config` must be an object, got a function instead. Did you mean `createParser({onEvent: fn})`?"
    );
  const { onEvent = noop, onError = noop, onRetry = noop, onComment, maxBufferSize } = config, pendingFragments = [];
  let pendingFragmentsLength = 0, isFirstChunk = true, id, data = "", dataLines = 0, eventType, terminated = false;
  function feed(chunk) {
    if (terminated)
      throw new Error(
        "Cannot feed parser: it was terminated after exceeding the configured max buffer size. Call `reset()` to resume parsing."
      );
    if (isFirstChunk && (isFirstChunk = false, chunk.charCodeAt(0) === 239 && chunk.charCodeAt(1) === 187 && chunk.charCodeAt(2) === 191 && (chunk = chunk.slice(3))), pendingFragments.length === 0) {
      const trailing2 = processLines(chunk);
      trailing2 !== "" && (pendingFragments.push(trailing2), pendingFragmentsLength = trailing2.length), checkBufferSize();
      return;
    }
    if (chunk.indexOf(`
`) === -1 && chunk.indexOf("\r") === -1) {
      pendingFragments.push(chunk), pendingFragmentsLength += chunk.length, checkBufferSize();
      return;
    }
    pendingFragments.push(chunk);
    const input = pendingFragments.join("");
    pendingFragments.length = 0, pendingFragmentsLength = 0;
    const trailing = processLines(input);
    trailing !== "" && (pendingFragments.push(trailing), pendingFragmentsLength = trailing.length), checkBufferSize();
  }
  function checkBufferSize() {
    maxBufferSize !== void 0 && (pendingFragmentsLength + data.length <= maxBufferSize || (terminated = true, pendingFragments.length = 0, pendingFragmentsLength = 0, id = void 0, data = "", dataLines = 0, eventType = void 0, onError(
      new ParseError(`Buffered data exceeded max buffer size of ${maxBufferSize} characters`, {
        type: "max-buffer-size-exceeded"
      })
    )));
  }
  function processLines(chunk) {
    let searchIndex = 0;
    if (chunk.indexOf("\r") === -1) {
      let lfIndex = chunk.indexOf(`
`, searchIndex);
      for (; lfIndex !== -1; ) {
        if (searchIndex === lfIndex) {
          dataLines > 0 && onEvent({ id, event: eventType, data }), id = void 0, data = "", dataLines = 0, eventType = void 0, searchIndex = lfIndex + 1, lfIndex = chunk.indexOf(`
`, searchIndex);
          continue;
        }
        const firstCharCode = chunk.charCodeAt(searchIndex);
        if (isDataPrefix(chunk, searchIndex, firstCharCode)) {
          const valueStart = chunk.charCodeAt(searchIndex + 5) === SPACE ? searchIndex + 6 : searchIndex + 5, value = chunk.slice(valueStart, lfIndex);
          if (dataLines === 0 && chunk.charCodeAt(lfIndex + 1) === LF) {
            onEvent({ id, event: eventType, data: value }), id = void 0, data = "", eventType = void 0, searchIndex = lfIndex + 2, lfIndex = chunk.indexOf(`
`, searchIndex);
            continue;
          }
          data = dataLines === 0 ? value : `${data}
${value}`, dataLines++;
        } else isEventPrefix(chunk, searchIndex, firstCharCode) ? eventType = chunk.slice(
          chunk.charCodeAt(searchIndex + 6) === SPACE ? searchIndex + 7 : searchIndex + 6,
          lfIndex
        ) || void 0 : parseLine(chunk, searchIndex, lfIndex);
        searchIndex = lfIndex + 1, lfIndex = chunk.indexOf(`
`, searchIndex);
      }
      return chunk.slice(searchIndex);
    }
    for (; searchIndex < chunk.length; ) {
      const crIndex = chunk.indexOf("\r", searchIndex), lfIndex = chunk.indexOf(`
`, searchIndex);
      let lineEnd = -1;
      if (crIndex !== -1 && lfIndex !== -1 ? lineEnd = crIndex < lfIndex ? crIndex : lfIndex : crIndex !== -1 ? crIndex === chunk.length - 1 ? lineEnd = -1 : lineEnd = crIndex : lfIndex !== -1 && (lineEnd = lfIndex), lineEnd === -1)
        break;
      parseLine(chunk, searchIndex, lineEnd), searchIndex = lineEnd + 1, chunk.charCodeAt(searchIndex - 1) === CR && chunk.charCodeAt(searchIndex) === LF && searchIndex++;
    }
    return chunk.slice(searchIndex);
  }
  function parseLine(chunk, start, end) {
    if (start === end) {
      dispatchEvent();
      return;
    }
    const firstCharCode = chunk.charCodeAt(start);
    if (isDataPrefix(chunk, start, firstCharCode)) {
      const valueStart = chunk.charCodeAt(start + 5) === SPACE ? start + 6 : start + 5, value2 = chunk.slice(valueStart, end);
      data = dataLines === 0 ? value2 : `${data}
${value2}`, dataLines++;
      return;
    }
    if (isEventPrefix(chunk, start, firstCharCode)) {
      eventType = chunk.slice(chunk.charCodeAt(start + 6) === SPACE ? start + 7 : start + 6, end) || void 0;
      return;
    }
    if (firstCharCode === 105 && chunk.charCodeAt(start + 1) === 100 && chunk.charCodeAt(start + 2) === 58) {
      const value2 = chunk.slice(chunk.charCodeAt(start + 3) === SPACE ? start + 4 : start + 3, end);
      value2.includes("\0") || (id = value2);
      return;
    }
    if (firstCharCode === 58) {
      if (onComment) {
        const line2 = chunk.slice(start, end);
        onComment(line2.slice(chunk.charCodeAt(start + 1) === SPACE ? 2 : 1));
      }
      return;
    }
    const line = chunk.slice(start, end), fieldSeparatorIndex = line.indexOf(":");
    if (fieldSeparatorIndex === -1) {
      processField(line, "", line);
      return;
    }
    const field = line.slice(0, fieldSeparatorIndex), offset = line.charCodeAt(fieldSeparatorIndex + 1) === SPACE ? 2 : 1, value = line.slice(fieldSeparatorIndex + offset);
    processField(field, value, line);
  }
  function processField(field, value, line) {
    switch (field) {
      case "event":
        eventType = value || void 0;
        break;
      case "data":
        data = dataLines === 0 ? value : `${data}
${value}`, dataLines++;
        break;
      case "id":
        value.includes("\0") || (id = value);
        break;
      case "retry":
        /^\d+$/.test(value) ? onRetry(parseInt(value, 10)) : onError(
          new ParseError(`Invalid \`retry\` value: "${value}"`, {
            type: "invalid-retry",
            value,
            line
          })
        );
        break;
      default:
        onError(
          new ParseError(
            `Unknown field "${field.length > 20 ? `${field.slice(0, 20)}…` : field}"`,
            { type: "unknown-field", field, value, line }
          )
        );
        break;
    }
  }
  function dispatchEvent() {
    dataLines > 0 && onEvent({
      id,
      event: eventType,
      data
    }), id = void 0, data = "", dataLines = 0, eventType = void 0;
  }
  function reset(options = {}) {
    if (options.consume && pendingFragments.length > 0) {
      const incompleteLine = pendingFragments.join("");
      parseLine(incompleteLine, 0, incompleteLine.length);
    }
    isFirstChunk = true, id = void 0, data = "", dataLines = 0, eventType = void 0, pendingFragments.length = 0, pendingFragmentsLength = 0, terminated = false;
  }
  return { feed, reset };
}
function isDataPrefix(chunk, i, firstCharCode) {
  return firstCharCode === 100 && chunk.charCodeAt(i + 1) === 97 && chunk.charCodeAt(i + 2) === 116 && chunk.charCodeAt(i + 3) === 97 && chunk.charCodeAt(i + 4) === 58;
}
function isEventPrefix(chunk, i, firstCharCode) {
  return firstCharCode === 101 && chunk.charCodeAt(i + 1) === 118 && chunk.charCodeAt(i + 2) === 101 && chunk.charCodeAt(i + 3) === 110 && chunk.charCodeAt(i + 4) === 116 && chunk.charCodeAt(i + 5) === 58;
}

// client/following.js
var NAMED_EVENTS = /* @__PURE__ */ new Set(["live", "gap", "reset", "invalid", "end", "removed"]);
var LASTING_MILLISECONDS = 3e3;
var Following = class {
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
  constructor(http, path, { silence = 4e4, ...options }, cursor = null) {
    this.#cursor = cursor;
    this.#http = http;
    this.#path = path;
    this.#options = { ...options, silence: Math.min(silence, 2 ** 31 - 1) };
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
        const step = this.#step = new AbortController();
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
    if (this.#cursor !== cursor || lasted || drained && !this.#wasDrained) this.#failures = 0;
    this.#wasDrained = drained;
    if (delay !== void 0) return delay;
    const failures = this.#failures++;
    return expired && !failures ? 0 : Math.max(backoff(failures), retry, atLeast);
  }
  /** Yields one connection's events. Returns why to connect again, or nothing at the end. */
  async *#connect({ signal }, attempt) {
    const { after, until, wait, last, before, compact, prefix, trace } = this.#options;
    const headers = { Accept: "text/event-stream", ...this.#cursor && { "Last-Event-ID": this.#cursor } };
    const query = { after, until, wait, last: after ? null : last, before, compact, prefix };
    const response = await this.#watched(this.#http.send(this.#path, { query, headers, signal }));
    if (response.status === 204) {
      const reason = before != null ? "now" : until === "turn" ? "closed" : until ?? "closed";
      return void (yield { type: "end", reason });
    }
    if (!response.headers.get("Content-Type")?.startsWith("text/event-stream")) {
      return { reason: "the answer was not an event stream" };
    }
    yield { type: "connection", state: "open" };
    attempt.openedAt = performance.now();
    let hadEvent = false;
    let previousName;
    const next = { reason: "the stream closed" };
    const messages = [];
    const parser = createParser({
      onEvent: (message2) => messages.push(message2),
      onRetry: (retry) => messages.push({ retry }),
      onComment: (comment) => messages.push({ comment })
    });
    const reader = response.body.getReader();
    const decoder = new TextDecoder();
    for (let read; !(read = await this.#watched(reader.read())).done; ) {
      this.#receivedBytes += read.value.length;
      parser.feed(decoder.decode(read.value, { stream: true }));
      for (const message2 of messages.splice(0)) {
        signal.throwIfAborted();
        trace?.(message2);
        if (message2.retry !== void 0) [attempt.retry, attempt.drained] = [message2.retry, hadEvent];
        if (message2.comment && message2.comment !== "heartbeat") next.reason = message2.comment;
        if (message2.data === void 0) continue;
        const event = eventOf(message2, previousName === "turn_end");
        previousName = message2.event;
        if (event?.type === "end" && event.reason === "token_expired") {
          this.#http.forgetToken();
          return { reason: "the token expired", expired: true };
        }
        hadEvent = true;
        this.#cursor = message2.id ?? this.#cursor;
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
    const wake = () => {
      if (globalThis.document?.hidden) return;
      if (this.#waiting || Date.now() - this.#heardAt > silence / 2) this.#interrupt("the page woke", 0);
    };
    const listeners = [
      [signal, "abort", () => this.#interrupt("stopped")],
      [globalThis, "offline", () => this.#waiting || this.#interrupt("the network is down")],
      [globalThis, "online", () => this.#interrupt("the network is back", 0)],
      [globalThis, "pageshow", wake],
      [globalThis.document, "visibilitychange", wake]
    ];
    for (const [target, name, listener] of listeners) target?.addEventListener?.(name, listener);
    return () => listeners.forEach(([target, name, listener]) => target?.removeEventListener?.(name, listener));
  }
};
function afterFailure(error) {
  if (!isPassing(error)) throw error;
  return { reason: error.message, atLeast: error.retryAfter * 1e3 };
}
function eventOf({ id, event, data }, endsTurn) {
  if (event === void 0) return { type: "frame", id, offset: offsetOf(id), frame: JSON.parse(data), endsTurn };
  if (event === "session") return { type: "session", id, session: JSON.parse(data) };
  return NAMED_EVENTS.has(event) ? { ...JSON.parse(data), ...id && { id } } : null;
}
function offsetOf(id) {
  const [first, sequence] = id.split("-").map(Number);
  return sequence === void 0 ? first : first * 1e3 + Math.min(sequence, 999);
}

// client/relay.js
var ATTEMPTS = 5;
var ATTEMPT_MILLISECONDS = 3e4;
var SLOWEST_BYTES_PER_MILLISECOND = 16;
var FILE_URL = /(?:^|\/)(v1\/sessions\/[^/?#]+\/files\/[0-9a-f]{32})(?:[?#]|$)/;
var Relay = class {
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
      const body = { sessionId: sessionId ?? void 0, agent: agent ?? void 0, title, metadata, config };
      return await this.#call("v1/sessions", { body, signal, onRepeat: () => repeated = true });
    } catch (error) {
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
    if (!/^[\w-]+$/.test(queued)) throw new RelayError("not_queued", "that is no queued prompt's id");
    await this.#call(sessionPath(sessionId, `/queue/${queued}`), { method: "DELETE", attempts: 1, signal });
  }
  async cancel(sessionId, { turn, signal } = {}) {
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
      body: isFile ? body : JSON.stringify(body)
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
      if (!isPassing(error) || error.status === 429 || failures + 1 >= attempts) throw error;
      if (error.code === "no_archive") throw error;
      onRepeat?.();
      await pause(Math.max(backoff(failures), error.retryAfter * 1e3), signal);
    }
  }
};
function feedbackPath(sessionId, turn) {
  if (!Number.isSafeInteger(turn)) throw new RelayError("bad_request", "a turn's id is a whole number");
  return sessionPath(sessionId, `/turns/${turn}/feedback`);
}

// client/resuming.js
var RESUMING_ATTEMPTS = 12;
var SILENCE_MILLISECONDS = 45e3;
async function resumingFetch(input, init, { fetch: fetch2 = globalThis.fetch, silence = SILENCE_MILLISECONDS } = {}) {
  const request2 = new Request(input, init);
  const body = request2.body ? await request2.arrayBuffer() : void 0;
  const headers = new Headers(request2.headers);
  if (body && !headers.has("Idempotency-Key")) headers.set("Idempotency-Key", randomKey());
  const leaving = new AbortController();
  const leave = () => leaving.abort(request2.signal.reason);
  request2.signal.addEventListener("abort", leave);
  if (request2.signal.aborted) leave();
  let failures = 0;
  let connection;
  async function heard(promise) {
    const timer = setTimeout(() => connection.abort(new TypeError("the network went silent")), silence);
    return promise.finally(() => clearTimeout(timer));
  }
  async function wait(error) {
    if (failures >= RESUMING_ATTEMPTS) throw error;
    await pause(failures++ ? backoff(failures - 2) : Math.random() * 100, leaving.signal);
    leaving.signal.throwIfAborted();
  }
  async function connect() {
    for (; ; ) {
      leaving.signal.throwIfAborted();
      const attempt = connection = new AbortController();
      leaving.signal.onabort = () => attempt.abort(leaving.signal.reason);
      const { method, credentials } = request2;
      try {
        const options = { credentials, ...init, method, body, headers: new Headers(headers), signal: attempt.signal };
        const response = await heard(fetch2(request2.url, options));
        const isFinal = response.status === 429 || response.status === 500 || !isPassing(response);
        if (isFinal || failures >= RESUMING_ATTEMPTS) return response;
        attempt.abort();
        await wait();
      } catch (error) {
        await wait(error);
      }
    }
  }
  async function* frames(response) {
    for (; ; ) {
      let error = new TypeError("the network closed the response early");
      try {
        if (yield* framesOf(response.body.getReader())) return;
      } catch (caught) {
        error = caught;
      }
      connection.abort();
      await wait(error);
      response = await connect();
      if (!isStream(response)) throw await refusal(response);
    }
  }
  async function* framesOf(reader) {
    const decoder = new TextDecoder();
    let [rest, frame, beats] = ["", "", 0];
    for (let read; !(read = await heard(reader.read())).done; ) {
      const text = decoder.decode(read.value, { stream: true });
      rest += text;
      if (!text.includes("\n")) continue;
      const blocks = rest.split("\n\n");
      rest = blocks.pop();
      let whole = "";
      for (const block of blocks) {
        if (block === ": done" || block === ": again") {
          yield block === ": done" ? whole + frame : whole;
          return block === ": done";
        }
        if (!block.startsWith(":")) frame += `${block}

`;
        const id = /\nid: (\S+)$/.exec(block.slice(-64))?.[1];
        if (!id) continue;
        headers.set("Last-Event-ID", id);
        [whole, frame, failures] = [whole + frame, "", 0];
      }
      if (whole) yield whole;
      if (blocks.includes(": heartbeat") && ++beats > 1) failures = 0;
    }
    return false;
  }
  const first = await connect();
  if (!isStream(first)) return first;
  const [source, encoder] = [frames(first), new TextEncoder()];
  const stream = new ReadableStream({
    async pull(controller) {
      const { done, value } = await source.next();
      if (done) controller.close();
      else controller.enqueue(encoder.encode(value));
    },
    cancel: (reason) => leaving.abort(reason)
  });
  return new Response(stream, first);
}
function isStream(response) {
  return response.status === 200 && response.headers.get("Content-Type")?.startsWith("text/event-stream");
}
export {
  Relay,
  RelayError,
  conversationOf,
  emptyConversation,
  reduce,
  resumingFetch
};
/*! This file includes eventsource-parser, under this licence:

MIT License

Copyright (c) 2026 Espen Hovlandsdal <espen@hovlandsdal.com>

Permission is hereby granted, free of charge, to any person obtaining a copy
of this software and associated documentation files (the "Software"), to deal
in the Software without restriction, including without limitation the rights
to use, copy, modify, merge, publish, distribute, sublicense, and/or sell
copies of the Software, and to permit persons to whom the Software is
furnished to do so, subject to the following conditions:

The above copyright notice and this permission notice shall be included in all
copies or substantial portions of the Software.

THE SOFTWARE IS PROVIDED "AS IS", WITHOUT WARRANTY OF ANY KIND, EXPRESS OR
IMPLIED, INCLUDING BUT NOT LIMITED TO THE WARRANTIES OF MERCHANTABILITY,
FITNESS FOR A PARTICULAR PURPOSE AND NONINFRINGEMENT. IN NO EVENT SHALL THE
AUTHORS OR COPYRIGHT HOLDERS BE LIABLE FOR ANY CLAIM, DAMAGES OR OTHER
LIABILITY, WHETHER IN AN ACTION OF CONTRACT, TORT OR OTHERWISE, ARISING FROM,
OUT OF OR IN CONNECTION WITH THE SOFTWARE OR THE USE OR OTHER DEALINGS IN THE
SOFTWARE.
*/
