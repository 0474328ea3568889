// Sends a draft, so that the relay stores it once, however often the user or a reload sends it again.

import { blockOf } from "./uploads.js";

// A prompt that a reload has cut off is sent again within this time. The relay remembers its key for an hour.
const RESUME_MILLISECONDS = 600_000;
const SEVERAL_VERSIONS = "several";

const inFlight = new WeakSet();

export const isInFlight = (draft) => inFlight.has(draft);

export const wasCutOff = (draft) => !inFlight.has(draft) && Date.now() - draft.sending?.at < RESUME_MILLISECONDS;

/**
 * Sends `request.text` and the draft's attachments to a target of composer.js, and takes them out of the draft.
 * Resolves to the `sessionId`, and to `hadArrived`, which says that an earlier attempt with other options counts.
 */
export async function send(draft, target, request) {
  const { attachments, key, signal } = draft;
  const sending = { at: Date.now(), ...request };
  const { text, ifRunning } = sending;
  inFlight.add(draft);
  draft.change({ sending });
  try {
    sending.options ??= await target.options();
    draft.change();
    const sessionId = await target.prepare(key, signal);
    const blocks = [];
    // One upload at a time leaves connections for the page's streams.
    for (const attachment of attachments) blocks.push(await blockOf(attachment, sessionId, signal));
    const prompt = blocks.length ? [...(text.trim() ? [{ type: "text", text }] : []), ...blocks] : text;

    const version = JSON.stringify([text, attachments.map(({ id }) => id)]);
    draft.change({ tried: (draft.tried ?? version) === version ? version : SEVERAL_VERSIONS });
    const options = { ifRunning, ...sending.options, idempotencyKey: key, signal };
    const hadArrived = await target.prompt(sessionId, prompt, options).then(
      () => false,
      (error) => confirmEarlierAttempt(draft, error),
    );
    if (draft.text.startsWith(text)) draft.type(draft.text.slice(text.length));
    draft.change({ attachments: draft.attachments.filter((each) => !attachments.includes(each)) });
    draft.renewKey();
    return { sessionId, hadArrived };
  } finally {
    inFlight.delete(draft);
    draft.change({ sending: null });
  }
}

/** The relay refuses a key that it has stored with another request, which proves that an earlier one arrived. */
function confirmEarlierAttempt(draft, error) {
  if (error.code !== "key_reused") throw error;
  if (draft.tried !== SEVERAL_VERSIONS) return true;
  draft.renewKey();
  throw new Error("this had arrived before you changed it. Send it again to add it as it is now");
}
