// The box to write in. A draft stays in it until the relay has stored the message, so no failure can lose the text.

import { useRef, useState } from "react";
import { EMPTY, changeDraft, useDrafts } from "./drafts.js";
import { upload } from "./files.jsx";
import { explain } from "./relay.js";

export function Composer({ chat, running, box }) {
  const draft = useDrafts().get(chat.id) ?? EMPTY;
  const [uploads, setUploads] = useState(0);
  const [problem, setProblem] = useState(null);
  const picker = useRef();
  const change = (how) => changeDraft(chat.id, how);
  const finish = () => change((draft) => draft.before ?? EMPTY);

  // Another window may have edited an earlier message, which replaces all that came after it.
  const replaces = chat.messages.find((message) => message.id === draft.messageId);
  const isReady = !chat.busy && !uploads && (chat.loaded || !draft.messageId);
  const canSend = isReady && Boolean(draft.text.trim() || draft.files.length);

  async function send(event) {
    event.preventDefault();
    if (!canSend) return;
    setProblem(null);
    box.current.focus();
    const text = draft.text.trim() || undefined;
    if (await chat.send({ text, files: draft.files, messageId: replaces?.id })) finish();
  }

  async function attach(file) {
    setUploads((count) => count + 1);
    try {
      const part = await upload(chat.id, file);
      change((draft) => ({ ...draft, files: [...draft.files, part] }));
    } catch (error) {
      setProblem(`${file.name} was not attached. ${explain(error)}`);
    }
    setUploads((count) => count - 1);
  }

  function pick({ target }) {
    setProblem(null);
    [...target.files].forEach(attach);
    target.value = ""; // The same file can then be picked again.
  }

  return (
    <form onSubmit={send}>
      {problem && <small role="alert">{problem}</small>}
      {draft.messageId && chat.loaded && !replaces && !chat.sending && (
        <small role="alert">The message that you were editing has been replaced. Your text will be sent as a new message.</small>
      )}
      <fieldset disabled={chat.sending}>
        {draft.messageId && <button type="button" onClick={finish}>Cancel edit</button>}
        {draft.files.map((file) => (
          <button
            key={file.url}
            type="button"
            aria-label={`Remove ${file.filename}`}
            onClick={() => change((draft) => ({ ...draft, files: draft.files.filter((each) => each !== file) }))}
          >
            × {file.filename}
          </button>
        ))}
        {uploads > 0 && <small>Uploading…</small>}
      </fieldset>
      <textarea
        ref={box}
        aria-label="Message"
        placeholder="Write a message"
        rows={1}
        autoFocus
        readOnly={chat.sending}
        value={draft.text}
        onChange={({ target }) => change((draft) => ({ ...draft, text: target.value }))}
        onKeyDown={(event) => event.key === "Enter" && !event.shiftKey && !event.nativeEvent.isComposing && send(event)}
      />
      <input ref={picker} type="file" multiple hidden onChange={pick} />
      <button type="button" className="attach" disabled={chat.sending} onClick={() => picker.current.click()}>Attach</button>
      {running && (
        <button type="button" disabled={chat.stopping} onClick={chat.stop}>{chat.stopping ? "Stopping…" : "Stop"}</button>
      )}
      <button className="primary" disabled={!canSend}>Send</button>
    </form>
  );
}
