// Attachments. The relay stores each file, and a message holds only the file's URL.

import { useState } from "react";
import { useTask } from "./hooks.js";
import { agent, explain, relay } from "./relay.js";

/** Returns the file as a part for a message. */
export async function upload(chatId, file) {
  // Without a charset, a browser would open plain text as Windows-1252.
  const mediaType = file.type === "text/plain" ? "text/plain; charset=utf-8" : file.type;
  const { url } = await relay.uploadFile(chatId, file, { agent, mediaType });
  return { type: "file", url, mediaType: file.type || "application/octet-stream", filename: file.name };
}

/** `<img>` and a new tab cannot send a token, so they get a signed URL. That expires, so each click signs anew. */
export function Attachment({ file }) {
  const [image, setImage] = useState(null);
  const [problem, setProblem] = useState(null);
  const sign = async (signal) => (await relay.signedUrl(file.url, { signal })).url;
  useTask(async (signal) => file.mediaType.startsWith("image/") && !image && setImage(await sign(signal)), []);

  function open() {
    setProblem(null);
    sign().then((url) => window.open(url, "_blank", "noopener"), (error) => setProblem(explain(error)));
  }

  return (
    <button className="file" onClick={open}>
      {image && <img src={image} alt="" />}
      {file.filename}
      {problem && <small role="alert">{problem}</small>}
    </button>
  );
}
