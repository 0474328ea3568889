// Draws a link to a file that the relay stores. `<img>` and `<a>` cannot send a token, so they get a signed URL.

import { relay } from "./access.js";
import { asText, element, formatBytes } from "./dom.js";
import { attempt } from "./problems.js";

const FILE_URL = /(?:^|\/)v1\/sessions\/[^/?#]+\/files\/[0-9a-f]{32}(?:[?#]|$)/;

export const isStoredFile = ({ type, uri }) => type === "resource_link" && FILE_URL.test(asText(uri));

export const fileChip = (name, detail, tag = "span.file", properties = {}) =>
  element(tag, { title: name, ...properties }, element("span.file-name", {}, name), element("span.hint", {}, detail));

/** A button that downloads the file. For an image, the button shows the image once that has loaded. */
export function storedFile({ uri, name: givenName, size }, isImage) {
  const name = asText(givenName) || "file";
  // A signed URL lasts for minutes, so each download asks for its own.
  const download = async () => element("a", { href: (await relay.signedUrl(uri)).url, download: name }).click();
  const node = fileChip(name, Number.isFinite(size) ? formatBytes(size) : "", "button.file", {
    type: "button",
    ariaLabel: `Download ${name}`,
    onclick: () => attempt(download),
  });
  function showImage({ url }) {
    element("img.attachment", { alt: name, src: url, onload: ({ target }) => node.replaceChildren(target) });
  }
  if (isImage) relay.signedUrl(uri).then(showImage, () => {}); // A click on the button shows the error.
  return node;
}
