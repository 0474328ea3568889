// The official chat clients, driven by fronts.py: a line of JSON in, and one out when that is done.

import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";
import { Chat } from "@ai-sdk/react";
import * as ai7 from "ai";
import * as ai6 from "ai6";

const { resumingFetch } = await import(process.argv[2]);

class Chat6 extends ai6.AbstractChat {
  constructor({ messages, ...options }) {
    const state = {
      messages,
      status: "ready",
      pushMessage: (message) => state.messages.push(message),
      popMessage: () => state.messages.pop(),
      replaceMessage: (index, message) => (state.messages[index] = structuredClone(message)),
      snapshot: structuredClone,
    };
    super({ ...options, state });
  }
}

class AiSdkPage {
  constructor({ kind, url, pool, id, headers, fetch, query = "" }) {
    Object.assign(this, { kind, id, headers, fetch, query, api: `${url}/v1/ai-sdk/${pool}` });
    this.use([]);
  }

  use(messages) {
    const [ai, Kind] = this.kind === "ai6" ? [ai6, Chat6] : [ai7, Chat];
    const transport = new ai.DefaultChatTransport({ api: this.api + this.query, headers: this.headers, fetch: this.fetch });
    this.chat = new Kind({ id: this.id, messages, transport, onToolCall: ({ toolCall }) => void this.calls?.push(toolCall) });
    this.id = this.chat.id;
    this.ai = ai;
  }

  async load() {
    const answer = await fetch(`${this.api}/${encodeURIComponent(this.id)}/messages`, { headers: this.headers });
    const messages = await answer.json();
    if (messages.length) await this.ai.validateUIMessages({ messages });
    this.use(messages);
    await this.chat.resumeStream();
  }

  send = (text, more) => this.chat.sendMessage({ text, ...more });
  edit = (index, text) => this.chat.sendMessage({ text, messageId: this.chat.messages[index].id });
  regenerate = () => this.chat.regenerate();
  resume = () => this.chat.resumeStream();
  forge = (index, text) => (this.chat.messages = this.chat.messages.with(index, { ...this.chat.messages[index], parts: [{ type: "text", text }] }));
  asked = () => (this.chat.messages.at(-1)?.parts ?? []).filter((part) => part.state === "approval-requested");

  // Sends a message, and gives `output` to each call for which `onToolCall` fires.
  async useTools(text, body, output) {
    this.calls = [];
    await this.chat.sendMessage({ text }, { body });
    for (const { toolName, toolCallId } of this.calls) await this.chat.addToolOutput({ tool: toolName, toolCallId, output });
    await this.chat.sendMessage(undefined, { body });
  }

  async approve(...answers) {
    for (const [at, part] of this.asked().entries()) {
      await this.chat.addToolApprovalResponse({ id: part.approval.id, approved: answers[at] });
    }
    await this.chat.sendMessage();
  }

  view() {
    const { messages, error } = this.chat;
    const texts = messages.map(({ parts }) => parts.map((part) => (part.type === "text" ? part.text : "")).join(""));
    return { messages, texts, error: error?.message };
  }
}

class AgUiPage {
  constructor({ url, pool, id, headers, fetch, direct }) {
    Object.assign(this, { headers, api: direct ?? `${url}/v1/ag-ui/${pool}`, custom: [] });
    this.agent = new HttpAgent({ url: this.api, threadId: id, headers, fetch });
    this.id = this.agent.threadId;
  }

  async run(parameters) {
    Object.assign(this, { error: undefined, events: [] });
    await this.agent.runAgent(parameters, {
      onEvent: ({ event }) => void (/^(RUN|STEP|SUBAGENT|RAW)/.test(event.type) && this.events.push(event)),
      onRunErrorEvent: ({ event }) => void (this.error = event.message),
      onCustomEvent: ({ event }) => void this.custom.push([event.name, event.value]),
    });
  }

  load = () => this.run();
  post = (messages, parameters) => (this.agent.setMessages(messages), this.run(parameters));
  setState = (state) => this.agent.setState(state);
  dismiss = (text) => this.send(text, { resume: this.asked().map(({ id }) => ({ interruptId: id, status: "cancelled" })) });
  asked = () => this.agent.pendingInterrupts ?? [];
  forge = (index, content) => this.agent.setMessages(this.agent.messages.with(index, { ...this.agent.messages[index], content }));
  send = (content, parameters) => this.add({ role: "user", content }, parameters);

  add(message, parameters) {
    this.agent.addMessage({ id: crypto.randomUUID(), ...message });
    return this.run(parameters);
  }

  edit(index, content) {
    this.agent.setMessages([...this.agent.messages.slice(0, index), { ...this.agent.messages[index], content }]);
    return this.run();
  }

  regenerate() {
    const index = this.agent.messages.findLastIndex(({ role }) => role === "user");
    return this.post(this.agent.messages.slice(0, index + 1));
  }

  approve(...answers) {
    const resume = this.asked().map(({ id }, at) => ({ interruptId: id, status: "resolved", payload: { approved: answers[at] } }));
    return this.run({ resume });
  }

  view() {
    const { messages, state } = this.agent;
    const spoken = messages.filter(({ role, content }) => content && ["user", "assistant"].includes(role));
    return { messages, state, texts: spoken.map(({ content }) => content), error: this.error, custom: this.custom, events: this.events, interrupts: this.asked() };
  }
}

const pages = new Map();
console.warn = console.error = (...words) => warnings.push(words.join(" "));
const warnings = [];

async function perform({ page, verb, words }) {
  if (verb === "open") {
    const [options] = words;
    const Page = options.kind === "ag-ui" ? AgUiPage : AiSdkPage;
    pages.set(page, new Page({ ...options, id: options.id ?? undefined, fetch: options.resuming ? resumingFetch : undefined }));
  }
  const it = pages.get(page);
  let thrown;
  try {
    if (verb === "stop") {
      await fetch(`${it.api}/${encodeURIComponent(it.id)}/cancel`, { method: "POST", headers: it.headers });
    } else if (!["open", "view"].includes(verb)) await it[verb](...words);
  } catch (error) {
    thrown = `${error.message}`;
  }
  const view = it.view();
  return { ...view, id: it.id, asked: it.asked().length, error: view.error ?? thrown ?? null, warnings: warnings.splice(0) };
}

for await (const line of createInterface({ input: process.stdin })) {
  const order = JSON.parse(line);
  perform(order).then((view) => console.log(JSON.stringify({ number: order.number, view })));
}
process.exit();
