// Takes the files that the user picks, pastes or drops for a prompt, and shows them in the prompt box.

import { IMAGE_TYPES, attachment as blockView } from "./content.js";
import { byId, element, formatBytes, setChildren } from "./dom.js";
import { fileChip } from "./files.js";
import { isLost, isUploading } from "./uploads.js";

const [form, files] = ["composer", "files"].map(byId);
/** By attachment, its row and the state that the row shows. */
const rows = new WeakMap();

byId("attach").onclick = () => files.click();

/** Calls `listener` with the files, each time that the user adds some. */
export function onFiles(listener) {
  function onTransfer(event, { files: found, types }) {
    // A spreadsheet copies its cells both as text and as a picture, and the user wants the text.
    if (!found.length || (event.type === "paste" && types.includes("text/plain"))) return;
    event.preventDefault();
    if (!form.hidden) listener([...found]);
  }
  files.onchange = () => {
    listener([...files.files]);
    files.value = "";
  };
  form.onpaste = (event) => onTransfer(event, event.clipboardData);
  const main = document.querySelector("main");
  main.ondrop = (event) => onTransfer(event, event.dataTransfer);
  main.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}

export function show(attachments, remove) {
  function row(attachment) {
    const state = [Boolean(attachment.block), Boolean(attachment.data), isUploading(attachment)].join();
    if (!rows.has(attachment)) {
      const button = { type: "button", ariaLabel: `Remove ${attachment.name}`, onclick: () => remove(attachment) };
      rows.set(attachment, { node: element("li", {}, element("span"), element("button", button, "×")) });
    }
    const shown = rows.get(attachment);
    if (shown.state !== state) shown.node.firstChild.replaceWith(preview(attachment));
    shown.state = state;
    return shown.node;
  }
  setChildren(byId("attachments"), attachments.map(row));
}

function preview(attachment) {
  const { name, type, size, data, block } = attachment;
  if (block) return blockView(block);
  if (isLost(attachment)) return fileChip(name, "Attach it again");
  if (isUploading(attachment)) return fileChip(name, "Uploading…");
  if (data && IMAGE_TYPES.includes(type)) return blockView({ type: "image", mimeType: type, data });
  return fileChip(name, formatBytes(size));
}
