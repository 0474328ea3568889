// Turns the files that the user attaches into the blocks of a prompt.
//
// An attachment is plain data, so that a draft can store it: an `id`, and the file's `name`, `type` and `size`.
// Once the file is uploaded, the attachment has its `block`. Until then a small file's content is in `data`.

import { relay } from "./access.js";
import { IMAGE_TYPES } from "./content.js";
import { asText, formatBytes, randomId } from "./dom.js";

const MAX_KEPT_BYTES = 2 * 2 ** 20;

const files = new WeakMap();
const uploads = new WeakMap();

export function attachmentOfFile(file) {
  const attachment = { id: randomId(), name: file.name, type: file.type, size: file.size };
  files.set(attachment, file);
  return attachment;
}

export const attachmentOfBlock = (block) => ({ id: randomId(), name: asText(block.name) || "Attachment", block });

/** Whether a reload has taken the file's content. */
export const isLost = (attachment) => !attachment.block && attachment.data === undefined && !files.has(attachment);

export const isUploading = (attachment) => Boolean(uploads.get(attachment)?.isRunning);

export const cancelUpload = (attachment) => uploads.get(attachment)?.controller.abort();

/** Copies a small file into its attachment, so that the file outlasts a reload before it is uploaded. */
export async function keepContent(attachment) {
  if (attachment.size > MAX_KEPT_BYTES) return;
  const data = await base64Of(files.get(attachment)).catch(() => undefined); // The upload reports that error.
  if (!attachment.block) attachment.data = data;
}

/** Resolves to the attachment's block for that session. The file is uploaded once, however often this is called. */
export async function blockOf(attachment, sessionId, userSignal) {
  if (attachment.block) return attachment.block;
  if (uploads.get(attachment)?.sessionId === sessionId) return uploads.get(attachment).block;
  const controller = new AbortController();
  const block = upload(attachment, sessionId, AbortSignal.any([controller.signal, userSignal]));
  const record = { sessionId, block, controller, isRunning: true };
  uploads.set(attachment, record);
  try {
    return await block;
  } catch (error) {
    uploads.delete(attachment);
    throw error.name === "AbortError" ? error : explained(error, attachment);
  } finally {
    record.isRunning = false;
  }
}

async function upload(attachment, sessionId, signal) {
  const { name, type, size, data } = attachment;
  if (isLost(attachment)) throw new Error("the page was reloaded before its upload. Remove it, and attach it again");
  const file = files.get(attachment) ?? new Blob([Uint8Array.from(atob(data), (each) => each.charCodeAt(0))]);
  // For a folder, or a file that has been moved, `fetch` fails as if the network were down.
  await file.slice(0, 1).arrayBuffer().catch(() => Promise.reject(new Error("it is no file that can be read")));
  try {
    const { url } = await relay.uploadFile(sessionId, file, { name, mediaType: type, signal });
    return { type: "resource_link", uri: url, name, mimeType: type || undefined, size };
  } catch (error) {
    if (error.code !== "no_archive" || !IMAGE_TYPES.includes(type)) throw error;
    return { type: "image", mimeType: type, data: await base64Of(file) }; // An image can go inside its prompt.
  }
}

function explained(error, { name, size }) {
  let why = error.message;
  if (error.code === "no_archive") {
    why = "this relay has no archive to keep files in, so it takes only images. Its operator can set --archive";
  } else if (error.status === 413) {
    // The 413 of a proxy names no limit.
    const [, limit] = /limit of (\d+) bytes/.exec(error.message) ?? [];
    const most = limit ? `files of up to ${formatBytes(Number(limit))}` : "no file that large";
    why = `it is too large. It has ${formatBytes(size)}, and this relay takes ${most}`;
  }
  const code = error.code === "unauthorized" ? error.code : undefined;
  return Object.assign(new Error(`"${name}" was not attached: ${why}`), { code });
}

async function base64Of(file) {
  const reader = new FileReader();
  await new Promise((onload, onerror) => {
    Object.assign(reader, { onload, onerror: () => onerror(reader.error) }).readAsDataURL(file);
  });
  return reader.result.split(",")[1] ?? "";
}
