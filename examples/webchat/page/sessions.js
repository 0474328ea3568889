// The user's chats, which the relay calls sessions, as they change.
//
// Over HTTP/1.1, all windows of a browser share six connections to the relay. So only one window follows the list,
// and it passes each change on to the others. When it closes or is hidden, another window takes over.

import { useState } from "react";
import { useTask } from "./hooks.js";
import { relay, user } from "./relay.js";

const NAME = `sessions:${user}`;

/** The relay stores the chat `abc` as the session `USER:abc`. */
export const chatIdOf = (session) => session.sessionId.slice(user.length + 1);

export function useSessions() {
  const [list, setList] = useState({ sessions: [], offline: false });
  useTask((signal) => share((change) => setList((list) => ({ ...list, ...change })), signal), []);
  return list;
}

async function share(show, signal) {
  const channel = new BroadcastChannel(NAME);
  let list; // Only the window that follows the relay has it.
  channel.onmessage = ({ data }) => (data === "hello" ? list && channel.postMessage(list) : show(data));
  channel.postMessage("hello");

  async function lead() {
    for await (const change of changes(signal)) {
      show(change);
      channel.postMessage((list = { ...list, ...change }));
    }
  }

  // Locks need HTTPS or localhost. Without them, each window follows the list itself.
  await (navigator.locks?.request(NAME, { signal }, lead) ?? lead()).finally(() => channel.close());
}

async function* changes(signal) {
  let sessions = [];
  const without = (id) => sessions.filter((each) => each.sessionId !== id);
  for await (const event of relay.followSessions({ signal })) {
    if (event.state === "waiting" || event.state === "open") yield { offline: event.state === "waiting" };
    if (event.type === "live" || event.type === "reset") ({ sessions } = await relay.listSessions({ limit: 200, signal }));
    else if (event.type === "session") sessions = [event.session, ...without(event.session.sessionId)];
    else if (event.type === "removed") sessions = without(event.sessionId);
    else continue;
    yield { sessions: sessions.sort((a, b) => b.updatedAt.localeCompare(a.updatedAt)) };
  }
}
