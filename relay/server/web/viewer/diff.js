// A tool call's change to files: two texts in ACP v1, a patch in v2.

import { asText, element, listOf } from "./dom.js";
import "./vendor/diff.js"; // defines Diff

const MOST_LINES = 2000;
const LINE_TAGS = { "+": "ins", "-": "del", "@": "span.hunk" };

export function diffView({ path, oldText, newText, changes, patch }) {
  const lines = changes ? asText(patch?.text).split("\n") : compare(asText(oldText), asText(newText));
  const paths = changes ? listOf(changes).map((change) => asText(change.path)) : [asText(path)];
  const count = (sign) =>
    lines.filter((line) => line[0] === sign && !(changes && /^(\+\+\+|---) /.test(line))).length;
  const shown = lines.slice(0, MOST_LINES);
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
