// Prepares a user's message for the model.
//
// A user can post any parts. So each part is built anew, with no options for the provider and no URL to fetch.

import { isUtf8 } from "node:buffer";

/** The model gets these as files. Add "application/pdf" if yours reads PDFs, or empty the list if it takes only text. */
const MEDIA_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

const textPart = (text) => ({ type: "text", text });

export function forModel(message) {
  if (message.role !== "user") return message;
  const parts = message.parts.flatMap((part) => {
    if (part.type === "text") return textPart(part.text);
    return part.type === "file" ? attachment(part) : [];
  });
  return { ...message, parts };
}

/** The worker has replaced the URL of an uploaded file with a `data:` URL that holds its content. */
function attachment({ url, mediaType, filename = "a file" }) {
  if (url?.startsWith("data:")) {
    if (MEDIA_TYPES.includes(mediaType)) return { type: "file", url, mediaType, filename };
    const bytes = Buffer.from(url.slice(url.indexOf(",") + 1), "base64");
    const isText = (mediaType?.startsWith("text/") || isUtf8(bytes)) && !bytes.includes(0);
    if (isText) return textPart(`[Attached: ${filename}]\n${bytes}`);
  }
  // A model refuses a file that it cannot read, and would then refuse every later message of the chat too.
  return textPart(`[Attached: ${filename}, which cannot be read]`);
}
