// One chat: its messages, and the box to write in.

import { isFileUIPart } from "ai";
import { useRef } from "react";
import { useRelayChat } from "./chat.js";
import { Composer } from "./composer.jsx";
import { changeDraft } from "./drafts.js";
import { useSeen } from "./hooks.js";
import { Message, isAsking } from "./message.jsx";

const SUGGESTIONS = ["Hello", "Count to 300", "I want a refund"];

export function Conversation({ id, session, offline }) {
  const chat = useRelayChat({ id, session, offline });
  const box = useRef();
  const last = chat.messages.at(-1);
  const asked = last?.parts.filter(isAsking).map((part) => part.approval.id) ?? [];
  const onAnswer = useSeen(asked.join()) ? chat.addToolApprovalResponse : null;
  const running = chat.busy || asked.length > 0 || Boolean(session?.running && last?.role === "user");

  function write(change) {
    changeDraft(id, change);
    box.current.focus();
  }

  function edit({ id: messageId, parts }) {
    const text = parts.map((part) => part.text ?? "").join("");
    write((draft) => ({ text, files: parts.filter(isFileUIPart), messageId, before: draft.before ?? draft }));
  }

  return (
    <main>
      <p role="status">{offline && "Reconnecting…"}</p>
      <div className="scroll">
        <div role="log">
          {chat.messages.map((message) => (
            <Message
              key={message.id}
              message={message}
              running={running && message === last}
              onEdit={chat.busy ? null : edit}
              onAnswer={onAnswer}
            />
          ))}
          {chat.problem && <small role="alert">{chat.problem}</small>}
          {chat.loaded && !last && (
            <div className="welcome">
              <h1>What can I do for you?</h1>
              {SUGGESTIONS.map((text) => (
                <button key={text} onClick={() => write((draft) => ({ ...draft, text }))}>{text}</button>
              ))}
            </div>
          )}
        </div>
      </div>
      <Composer chat={chat} running={running} box={box} />
    </main>
  );
}
