// The AI SDK's `useChat`, pointed at the relay and kept up to date with the user's other devices.

import { useChat } from "@ai-sdk/react";
import { resumingFetch } from "acp-relay-client";
import { DefaultChatTransport, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";
import { useEffect, useRef, useState } from "react";
import { useTask } from "./hooks.js";
import { agent, checked, explain, fetchWithToken, url } from "./relay.js";

const api = `${url}/v1/ai-sdk/${agent}`;

/** The relay starts its response once it has stored the message. `useChat` has no callback for that moment. */
class Transport extends DefaultChatTransport {
  async sendMessages(options) {
    const stream = await super.sendMessages(options);
    options.metadata?.onStored();
    return stream;
  }
}

const transport = new Transport({
  api: `${api}?version=7`,
  // Each attempt gets a new token, so an answer can outlast one.
  fetch: (address, init) => resumingFetch(address, init, { fetch: fetchWithToken }).then(checked),
});

export function useRelayChat({ id, session, offline }) {
  const chat = useChat({ id, transport, sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses });
  const [loaded, setLoaded] = useState(false);
  const [sending, setSending] = useState(false);
  const [stopping, setStopping] = useState(false);
  const [stopError, setStopError] = useState(null);
  const stored = useRef();
  const busy = sending || chat.status === "submitted" || chat.status === "streaming";

  async function load(signal) {
    if (busy) return;
    const messages = await (await checked(await fetchWithToken(`${api}/${id}/messages`, { signal }))).json();
    chat.setMessages(messages);
    setLoaded(true);
    if (messages.at(-1)?.role === "user") chat.resumeStream(); // Its answer is under way.
  }

  // A session's offset grows with whatever any device does in the chat.
  useTask(load, [busy, session?.offset, offline]);
  useEffect(() => void (offline || chat.clearError()), [offline]);
  const isAnswering = busy || Boolean(session?.running);
  useEffect(() => setStopError(null), [isAnswering]);

  /** Returns whether the relay has stored the message. */
  async function send(message) {
    setSending(true);
    stored.current = new Promise((resolve) => {
      const metadata = { onStored: () => resolve(true) };
      chat.sendMessage(message, { metadata }).finally(() => resolve(false));
    });
    const isStored = await stored.current;
    if (!isStored) chat.setMessages(chat.messages); // These are the messages from before the attempt.
    setSending(false);
    return isStored;
  }

  /** The SDK's own `stop` only closes this page's request. A cancel ends the answer, for every device. */
  async function stop() {
    setStopping(true);
    setStopError(null);
    try {
      // A cancel must not overtake its message. If that does not get through soon, give up sending it.
      const late = new Promise((resolve) => setTimeout(resolve, offline ? 0 : 2000, false));
      if (sending && !(await Promise.race([stored.current, late]))) return await chat.stop();
      await checked(await fetchWithToken(`${api}/${id}/cancel`, { method: "POST", signal: AbortSignal.timeout(10_000) }));
    } catch (error) {
      setStopError(`The answer was not stopped. ${explain(error)}`);
    } finally {
      setStopping(false);
    }
  }

  const { messages, addToolApprovalResponse } = chat;
  const problem = stopError ?? (chat.error && explain(chat.error));
  return { id, messages, loaded, busy, sending, stopping, problem, send, stop, addToolApprovalResponse };
}
