// Marks the words of a search in text: in a result's snippet, and in the turn that the result opens.

import { element } from "./dom.js";

const escaped = (word) => word.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
const longestFirst = (words) => words.toSorted((one, other) => other.length - one.length);
const patternOf = (words) => new RegExp(`(${longestFirst(words).map(escaped).join("|")})`, "giu");

/** The text as strings and `mark` elements. */
export function marked(text, words) {
  if (!words.length) return [text];
  return text.split(patternOf(words)).map((piece, index) => (index % 2 ? element("mark", {}, piece) : piece));
}

/**
 * Highlights the words inside these nodes, and nowhere else. Returns the range of the best match, if there is one.
 * It changes no node, so an answer that still grows is drawn as before.
 */
export function highlight(nodes, words) {
  const ranges = words.length ? nodes.flatMap((node) => rangesIn(node, patternOf(words))) : [];
  globalThis.CSS.highlights?.set("match", ranges.reduce((all, range) => all.add(range), new Highlight()));
  // As in the relay's snippet, that is the first place of the longest word.
  return ranges.reduce((best, range) => (String(range).length > String(best).length ? range : best), ranges[0]);
}

function rangesIn(node, pattern) {
  const [ranges, walker] = [[], document.createTreeWalker(node, NodeFilter.SHOW_TEXT)];
  for (let text; (text = walker.nextNode()); ) {
    if (text.parentElement.closest(".tools")) continue;
    for (const { index, 0: word } of text.data.matchAll(pattern)) {
      const range = new Range();
      range.setStart(text, index);
      range.setEnd(text, index + word.length);
      ranges.push(range);
    }
  }
  return ranges;
}
