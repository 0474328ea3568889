/** One relay, or the load balancer in front of several. */
export class Relay {
  /** `url` may have a path prefix. In a page it may be relative. */
  constructor(url: string | URL, options?: RelayOptions);
  /** The session's events, each once and in order, over as many connections as it takes. */
  follow(sessionId: string, options?: FollowOptions): Following;
  /**
   * Each session's document as it changes. List the sessions at the first `live`, and again at each `reset`.
   * `after` is an event's `id`.
   */
  followSessions(
    options?: Abortable & { prefix?: string; after?: string | null; silence?: number },
  ): Following<ListEvent>;
  /** The sessions that the token may see, last updated first. `cursor` is the `next` of the page before. */
  listSessions(
    options?: Abortable & {
      /** Only sessions that have all of these words. A page of those may be short, and still have a `next`. */
      q?: string;
      prefix?: string;
      updatedAfter?: Date | string;
      limit?: number;
      cursor?: string | null;
    },
  ): Promise<{ sessions: Session[]; next: string | null }>;
  /** Each session whose title, prompts or answers have all the words, over as many pages as it takes. */
  searchSessions(words: string, options?: Abortable & { prefix?: string }): AsyncGenerator<Session>;
  /** The pools of workers that the token may use, and what each offers. */
  listAgents(options?: Abortable): Promise<{ agents: Agent[] }>;
  getSession(sessionId: string, options?: Abortable): Promise<Session>;
  /** Without `sessionId`, the relay makes one up under the token's prefix. `agent` names a worker pool. */
  createSession(options?: Abortable & SessionPatch & { sessionId?: string; agent?: string }): Promise<Session>;
  /** A JSON merge patch: null removes. Without the `read` scope it gives null. */
  updateSession(sessionId: string, patch: SessionPatch, options?: Abortable): Promise<Session | null>;
  /** Erases it for good. This needs the `admin` scope. */
  deleteSession(sessionId: string, options?: Abortable): Promise<void>;
  /** Erases every session under the prefix, and gives their number once nothing is left. This needs `admin`. */
  deleteSessions(prefix: string, options?: Abortable): Promise<number>;
  /** The sessions under the prefix, as JSON Lines. It needs `admin` and `read`. A cut stream fails. */
  exportSessions(prefix: string, options?: Abortable): Promise<ReadableStream<Uint8Array>>;
  /** A new session with only the path to `leaf`: a fork, or if it is `closed` a share. */
  copySession(
    sessionId: string,
    options?: Abortable & { newId?: string; leaf?: number | null; closed?: boolean },
  ): Promise<Session>;
  /** Rates a turn, in place of any earlier feedback of the token's subject. */
  giveFeedback(
    sessionId: string,
    turn: number,
    rating: 1 | -1,
    options?: Abortable & { comment?: string | null },
  ): Promise<void>;
  removeFeedback(sessionId: string, turn: number, options?: Abortable): Promise<void>;
  /** The conversation, oldest turn first. `before` is the `next` of the page before; `leaf` picks a branch. */
  turns(
    sessionId: string,
    options?: Abortable & { last?: number; before?: number | null; leaf?: number | null },
  ): Promise<Turns>;
  /** Starts one turn, however often it has to be sent. Give a key to send it again yourself. */
  prompt(
    sessionId: string,
    prompt: string | readonly ContentBlock[],
    options?: PromptOptions & { ifRunning?: "reject" },
  ): Promise<{ turn: number; offset: number }>;
  prompt(
    sessionId: string,
    prompt: string | readonly ContentBlock[],
    options: PromptOptions & { ifRunning?: "reject" | "queue" | "interrupt" },
  ): Promise<{ turn: number; offset: number } | { turn: null; queued: string }>;
  /** Takes a queued prompt back. If it has started, this throws `not_queued`. */
  unqueue(sessionId: string, queued: string, options?: Abortable): Promise<void>;
  /** With `turn`, it is retried and never hits a later turn. */
  cancel(sessionId: string, options?: Abortable & { turn?: number | null }): Promise<{ offset: number }>;
  /** Answers a pending request. If it has an answer already, this throws `not_pending`. */
  reply(sessionId: string, id: RequestId, result: object, options?: Abortable): Promise<{ offset: number }>;
  /**
   * Stores a file in the session. A prompt names it by its `url`. With `agent`, the id is that of a chat in
   * `useChat` or an AG-UI client, which need not have a message yet.
   */
  uploadFile(
    sessionId: string,
    file: Blob,
    options?: Abortable & { name?: string; mediaType?: string; agent?: string },
  ): Promise<{ id: string; url: string }>;
  /** An absolute URL that loads the file for some minutes with no token, as `<img>` and `<a>` need. */
  signedUrl(fileUrl: string, options?: Abortable): Promise<{ url: string; expiresAt: string }>;
}

/**
 * For the `fetch` option of the AI SDK's transport and of AG-UI's `HttpAgent`. It repeats a request whose
 * connection breaks, and goes on where that stopped, so the client sees one response and one turn runs.
 */
export function resumingFetch(
  input: RequestInfo | URL,
  init?: RequestInit,
  options?: {
    /** Makes each attempt, for example with a fresh token. */
    fetch?: typeof fetch;
    /** Milliseconds without a byte after which a connection counts as dead: 45,000. */
    silence?: number;
  },
): Promise<Response>;

export interface RelayOptions {
  /**
   * A function is called for the first request, and again when its token has expired or is refused.
   * If it throws, it is tried again later; a RelayError of your own gives up.
   */
  token?: string | (() => string | null | undefined | Promise<string | null | undefined>);
  /** As for `fetch`: "include" sends cookies to another origin. */
  credentials?: "omit" | "same-origin" | "include";
}

export interface Abortable {
  signal?: AbortSignal;
}

export interface PromptOptions extends Abortable {
  /** The turn that this one follows; 0 for none. To edit or regenerate a turn, give that turn's `parent`. */
  parent?: number;
  /** The agent gets it as the prompt's `_meta`. */
  meta?: Record<string, unknown>;
  idempotencyKey?: string;
}

/** Aborting the signal ends the iteration without an error. */
export interface FollowOptions extends Abortable {
  /** An offset, an event's `id`, a conversation's `cursor`, or "now". It overrides `last`. */
  after?: number | string | null;
  until?: "now" | "idle" | "turn" | "closed";
  /** Seconds to wait for a session that does not exist yet. */
  wait?: number;
  /** Only this many of the last turns. */
  last?: number;
  before?: number | string;
  /** Join adjacent text chunks of history. */
  compact?: boolean;
  /** Milliseconds without a byte after which a connection counts as dead: 40,000, or over two heartbeats. */
  silence?: number;
  /** Sees the stream as it came. */
  trace?: (
    part: { id?: string; event?: string; data: string } | { retry: number } | { comment: string },
  ) => void;
}

/** Can be iterated once. It throws a RelayError only for what trying again cannot mend. */
export interface Following<Event = RelayEvent> extends AsyncIterable<Event> {
  /** The bytes received so far, across reconnects. It grows even while one large event is still arriving. */
  readonly receivedBytes: number;
  /** Drops the connection and resumes after `delay` milliseconds. Between connections, ends the wait. */
  reconnect(delay?: number): void;
}

export type RelayEvent =
  | {
      type: "frame";
      id: string;
      offset: number;
      frame: Frame;
      /** Whether the relay says that this frame ended a turn. `follow` always sets it. */
      endsTurn?: boolean;
    }
  | { type: "live"; id: string; offset: number; running: boolean; pending: AgentRequest[] }
  | { type: "gap"; id: string; after: number; through: number }
  | { type: "reset"; id: string }
  | { type: "invalid"; id: string; offset: number; reason: string }
  | { type: "end"; reason: string }
  | { type: "connection"; state: "connecting"; cursor: string | null }
  | { type: "connection"; state: "open" }
  | { type: "connection"; state: "waiting"; reason: string; delay: number };

export type ListEvent =
  | { type: "session"; id: string; session: Session }
  | { type: "removed"; id: string; sessionId: string }
  | { type: "live" | "reset"; id: string }
  | Extract<RelayEvent, { type: "connection" }>;

export class RelayError extends Error {
  constructor(code: string, message: string);
  /** The relay's own code, or `unreachable`, `unavailable` or `unexpected` if the relay did not answer. */
  readonly code: string;
  /** The HTTP status, or 0. */
  readonly status: number;
  /** Seconds, if the relay named them. */
  readonly retryAfter: number | null;
}

export interface Session {
  sessionId: string;
  offset: number;
  running: boolean;
  turn: number | null;
  pending: AgentRequest[];
  closed: boolean;
  updatedAt: string;
  expiresAt: string | null;
  createdAt: string;
  agent: string | null;
  /** The user's, or else the agent's, or else the start of the first prompt. */
  title: string | null;
  metadata: Record<string, unknown>;
  config: Record<string, string | boolean>;
  /** The prompts that wait, in order, each with its first 80 characters. */
  queued: { id: string; text: string }[];
  /** Only from `createSession`, if no worker has served the pool. */
  warning?: string;
  /** Only from a search. `turn` is null if only the title has any of the words. `snippet` is plain text. */
  match?: { turn: number | null; snippet: string };
}

export interface Agent {
  name: string;
  workers: number;
  /** Whether a worker has said what the pool offers. */
  probed: boolean;
  /** With the values that a session's `config` may have. */
  options: ConfigOption[];
  commands: { name: string; description: string; input?: { hint: string } | null }[];
  promptCapabilities: { image: boolean; audio: boolean; embeddedContext: boolean };
}

export type ConfigOption = { id: string; name: string; description?: string | null; category?: string | null } & (
  | { type: "boolean"; currentValue: boolean }
  | {
      type: "select";
      currentValue: string;
      options: ConfigValue[] | { group: string; name: string; options: ConfigValue[] }[];
    }
);

export interface ConfigValue {
  value: string;
  name: string;
  description?: string | null;
}

export interface SessionPatch {
  title?: string | null;
  metadata?: Record<string, unknown> | null;
  config?: Record<string, string | boolean | null> | null;
}

export interface Turns {
  turns: Turn[];
  next: number | null;
  /** `follow` goes on from here, as its `after`. */
  offset: number;
  /** As these turns leave them. */
  plan: Conversation["plan"];
  info: Conversation["info"];
}

export interface Turn {
  turn: number;
  /** 0 for none. */
  parent: number;
  /** The turns with that parent, itself included, oldest first. */
  siblings: number[];
  startedAt: string;
  endedAt: string | null;
  stopReason: string | null;
  usage: {
    totalTokens: number;
    inputTokens: number;
    outputTokens: number;
    thoughtTokens?: number;
    cachedReadTokens?: number;
    cachedWriteTokens?: number;
  } | null;
  items: Item[];
  /** One for each subject, oldest first. */
  feedback: Feedback[];
}

export interface Feedback {
  subject: string | null;
  rating: 1 | -1;
  /** Only its author and a token with `admin` get it. */
  comment: string | null;
  updatedAt: string;
}

export type RequestId = string | number | null;

/** A JSON-RPC message, as its writer sent it. */
export interface Frame {
  jsonrpc: "2.0";
  id?: RequestId;
  method?: string;
  params?: any;
  result?: any;
  error?: any;
}

export interface AgentRequest extends Frame {
  id: RequestId;
  method: string;
}

export interface ContentBlock {
  type: string;
  [field: string]: unknown;
}

export const emptyConversation: Conversation;

/** Where `reduce` goes on from after a page of turns. */
export function conversationOf(page: Pick<Turns, "turns" | "offset"> & Partial<Turns>): Conversation;

/** Pure. An item that the event leaves alone stays the same object, so `===` tells what to draw again. */
export function reduce(conversation: Conversation, event: RelayEvent): Conversation;

export interface Conversation {
  readonly items: readonly Item[];
  readonly plan: readonly { content: string; status: string; priority?: string }[];
  /** The agent's requests that wait for `reply`. */
  readonly pending: readonly AgentRequest[];
  /** The client's requests that wait for the agent. The reducer needs them to tell whose a response is. */
  readonly calls?: readonly { id: string | number; method: string; ownsTurn: boolean }[];
  /** The sessions of the sub-agents that were announced. The reducer needs them to tell whose a frame is. */
  readonly children?: readonly string[];
  /** The latest mode, commands, options, title and usage, by update kind, such as `usage_update`. */
  readonly info: Readonly<Record<string, Record<string, unknown> | undefined>>;
  readonly running: boolean;
  /** The running turn's id, if its start was seen. */
  readonly turn: number | null;
  /** Why the last turn ended: ACP's stop reason, an error's reason such as `worker_lost`, or `error`. */
  readonly stopReason: string | null;
  /** Give it to `follow` as `after` to go on from here. */
  readonly cursor: string | null;
}

/** `key` is unique in its conversation, and stays as the item grows. */
export type Item = { readonly key: string } & Readonly<
  | {
      type: "user" | "agent" | "thought";
      text: string;
      content: ContentBlock[];
      messageId: string | null;
      prompt?: true;
      /** The agent has changed or removed this prompt. The log has the original. */
      revised?: true;
    }
  | {
      type: "tool";
      toolCallId: string;
      title: string;
      kind: string;
      status: string;
      content: ContentBlock[];
      locations: Record<string, unknown>[];
      rawInput?: unknown;
      rawOutput?: unknown;
      /** The session of the sub-agent that has made the call. Each agent has call ids of its own. */
      child?: string;
    }
  | { type: "request"; request: AgentRequest; open: boolean; result: any }
  | {
      type: "ending";
      turn: number | null;
      stopReason: string;
      error: { message: string; code?: number; data?: unknown } | null;
    }
  | { type: "gap"; after: number; through: number }
  | { type: "invalid"; reason: string }
  | { type: "update"; update: { sessionUpdate: string; [field: string]: unknown }; child?: string }
>;
