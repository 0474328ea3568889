// One message, with its text, its files, and its tool calls and their approvals.

import { getToolName, isToolUIPart } from "ai";
import { Attachment } from "./files.jsx";

const OUTCOMES = { "output-available": "Done", "output-denied": "Denied", "output-error": "Not done" };

export const isAsking = (part) => part.state === "approval-requested";

export function Message({ message, running, onEdit, onAnswer }) {
  const { role, parts, metadata } = message;
  // The route sets `finished`. The relay sets `error` if the message never reached the route.
  const isCutShort = role === "assistant" && !running && !metadata?.finished;
  return (
    <article className={role}>
      {role === "user" && <button className="edit" disabled={!onEdit} onClick={() => onEdit(message)}>Edit</button>}
      <div>
        {parts.map((part, at) => <Part key={part.url ?? at} part={part} onAnswer={onAnswer} />)}
        {isCutShort && <small>{metadata?.error?.message ?? "This answer was not finished."}</small>}
      </div>
    </article>
  );
}

function Part({ part, onAnswer }) {
  if (part.type === "text") return <p>{part.text}</p>;
  if (part.type === "file") return <Attachment file={part} />;
  if (!isToolUIPart(part)) return null;
  // The second half of a double click does not count.
  const choose = (approved) => (click) => click.detail < 2 && onAnswer({ id: part.approval.id, approved });
  return (
    <div className="tool">
      <span><strong>{getToolName(part)}</strong> <code>{JSON.stringify(part.input)}</code></span>
      {isAsking(part) ? (
        <>
          <button disabled={!onAnswer} onClick={choose(false)}>Deny</button>
          <button disabled={!onAnswer} onClick={choose(true)} className="primary">Allow</button>
        </>
      ) : (
        <small>{OUTCOMES[part.state]}</small>
      )}
    </div>
  );
}
