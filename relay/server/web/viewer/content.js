// Draws ACP's content blocks, and a tool call's input, output and diffs.

import { asText, element, link, listOf } from "./dom.js";
import { isStoredFile, storedFile } from "./files.js";
import "./vendor/diff.js"; // This defines the global `Diff`.

export const IMAGE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const MAX_DIFF_LINES = 2000;
const LINE_TAGS = { "+": "ins", "-": "del", "@": "span.hunk" };
const FENCED = /(?:^|\r?\n)(`{3,})[^`\n]*\n(.*?)\r?\n\1[ \t]*(?:\r?\n|$)/s;

export const isText = (block) => block?.type === "text" && typeof block.text === "string";

/** Draws a block that is not text. An image is shown only if the frame or the relay has it, never another host. */
export function attachment(block) {
  const { type, mimeType, data } = block;
  if (type === "image" && IMAGE_TYPES.includes(mimeType) && data) {
    return element("img.attachment", {
      src: `data:${mimeType};base64,${asText(data)}`,
      alt: "An attached image",
    });
  }
  if (isStoredFile(block)) return storedFile(block, IMAGE_TYPES.includes(mimeType));
  if (type === "resource_link") {
    const name = link(block.uri, asText(block.title ?? block.name));
    return element("p.attachment", {}, name, " ", element("span.hint", {}, asText(block.uri)));
  }
  if (type === "resource") return collapsed(asText(block.resource?.uri), block.resource?.text ?? block);
  return collapsed(`Content of type ${asText(type)}`, block);
}

export function toolContent({ content, locations, rawInput, rawOutput }) {
  const places = listOf(locations).map(({ path, line }) =>
    [path, line].filter(Boolean).map(asText).join(":"),
  );
  return [
    ...(places.length ? [element("p.places", {}, places.join(", "))] : []),
    ...labelled("Input", rawInput),
    ...listOf(content).map(toolPart),
    ...labelled("Output", rawOutput),
  ];
}

function toolPart(part) {
  if (part.type === "diff") return diffView(part);
  if (part.type !== "content" || !part.content) return attachment(part);
  if (!isText(part.content)) return attachment(part.content);
  // Some agents fence a command's output, and others give it as it is. So only fences count as Markdown.
  const pieces = part.content.text.split(FENCED).filter((piece, index) => index % 3 !== 1 && piece.trim());
  return element("div.output", {}, pieces.map((piece) => element("pre", {}, piece)));
}

function labelled(label, value) {
  return value == null ? [] : [element("p.label", {}, label), element("pre", {}, asText(value))];
}

export function collapsed(label, value) {
  return element("details.folded", {}, element("summary", {}, label), element("pre", {}, asText(value)));
}

/** A tool call's change to files, which is two texts in ACP v1 and a patch in v2. */
function diffView({ path, oldText, newText, changes, patch }) {
  const lines = changes ? asText(patch?.text).split("\n") : compare(asText(oldText), asText(newText));
  const paths = changes ? listOf(changes).map((change) => asText(change.path)) : [asText(path)];
  const count = (sign) =>
    lines.filter((line) => line[0] === sign && !(changes && /^(\+\+\+|---) /.test(line))).length;
  const shown = lines.slice(0, MAX_DIFF_LINES);
  if (lines.length > shown.length) shown.push(`@@ and ${lines.length - shown.length} more lines @@`);
  return element(
    "figure.diff",
    {},
    element(
      "figcaption",
      {},
      element("span.path", {}, paths.join(", ")),
      element("span.added", {}, `+${count("+")}`),
      element("span.removed", {}, `−${count("-")}`),
    ),
    element(
      "pre",
      {},
      shown.map((line) => line && element(LINE_TAGS[line[0]] ?? "span", {}, line)),
    ),
  );
}

function compare(before, after) {
  const patch = globalThis.Diff.structuredPatch("", "", before, after, "", "", { context: 3, timeout: 200 });
  // Texts too different to compare in that time are shown as one replacing the other.
  if (!patch) return [...signed("-", before), ...signed("+", after)];
  return patch.hunks.flatMap(({ oldStart, oldLines, newStart, newLines, lines }) => [
    `@@ -${oldStart},${oldLines} +${newStart},${newLines} @@`,
    ...lines.filter((line) => line[0] !== "\\"),
  ]);
}

const signed = (sign, text) => (text ? text.split("\n").map((line) => sign + line) : []);
