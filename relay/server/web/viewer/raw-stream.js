// The panel that shows the raw stream: its latest events, and each disconnection and resume.

import { byId, element, joinWithDots, pluralize, setText } from "./dom.js";
import { ScrollPin, throttled } from "./pacing.js";

const MAX_ROWS = 100;
const MAX_CHARACTERS = 1000;
const TEXT_FIELD = /^(.*?)("text":"(?:[^"\\]|\\.)*"?)(.*)$/;

const rows = byId("wire-rows");
const pin = new ScrollPin(byId("wire-scroller"));
let unshown = [];
let frames = 0;
let resumes = 0;
/** Why the stream was last disconnected, until it is live again. */
let breakNote = "";
let resumeNote = "";
let lastEventId = null;

const draw = throttled(() => {
  const count = frames ? pluralize(frames, "frame") : "No new frames yet";
  setText(byId("wire-count"), joinWithDots(count, resumes && pluralize(resumes, "resume")));
  byId("wire-empty").hidden = frames > 0;
  // While the user has scrolled up to read, no rows are added.
  if (byId("wire").hidden || !pin.pinned) return;
  rows.append(...unshown.splice(0).map(row));
  while (rows.childElementCount > MAX_ROWS) rows.firstElementChild.remove();
  pin.toEnd();
});
byId("wire-scroller").addEventListener("scroll", () => unshown.length && draw());

export function setOpen(open) {
  byId("wire").hidden = !open;
  byId("toggle-wire").ariaExpanded = open;
  draw();
}

export function clear() {
  rows.replaceChildren();
  [unshown, frames, resumes, breakNote, resumeNote] = [[], 0, 0, "", ""];
  pin.toEnd();
  draw();
}

/** Adds a row for an event or a comment, as the client's `trace` option reports it. */
export function add(part) {
  if (part.data !== undefined && !part.event) frames++;
  if (part.event === "live" && breakNote) {
    resumes++;
    [breakNote, resumeNote] = ["", lastEventId ? `Resumed with Last-Event-ID: ${lastEventId}` : "Resumed"];
  }
  if (unshown.push(part) > MAX_ROWS) unshown.shift();
  draw();
}

export function addTurns({ turns, offset }) {
  add({ tone: "good", note: `GET turns: ${pluralize(turns.length, "turn")}, up to offset ${offset}` });
}

export function addConnection({ state, cursor, reason, delay }) {
  if (state === "connecting") {
    lastEventId = cursor;
    add({ tone: "good", note: cursor ? `GET events, Last-Event-ID: ${cursor}` : "GET events" });
  }
  if (state === "waiting") {
    breakNote = `Disconnected: ${reason}. Next try in ${(delay / 1000).toFixed(1)} s.`;
    add({ tone: "danger", note: breakNote });
  }
}

/** Explains the status of the session's stream. It takes that status as given, so the two never disagree. */
export function showStatus({ tone, label }) {
  let text = label;
  if (tone === "good") text = resumeNote || "Cut the connection during an answer to watch it resume.";
  if (tone === "danger") text = breakNote || "Disconnected: the relay is not answering.";
  byId("wire-resume").className = tone === "danger" || (tone === "good" && resumeNote) ? tone : "";
  setText(byId("wire-resume"), text);
}

function row({ tone, note, comment, ...fields }) {
  if (note) return element(`li.note.${tone}`, {}, note);
  if (comment !== undefined) return element("li", {}, `: ${comment}`);
  const lines = ["retry", "id", "event", "data"].filter((name) => fields[name] !== undefined);
  return element(
    "li",
    {},
    lines.map((name) => line(name, String(fields[name]))),
  );
}

function line(name, value) {
  const shown = value.length > MAX_CHARACTERS ? `${value.slice(0, MAX_CHARACTERS)}…` : value;
  // The text is an element of its own, so that a narrow panel shortens the JSON around it and not the text.
  const [, head = shown, text, tail] = shown.match(TEXT_FIELD) ?? [];
  return element(
    `div.${name}`,
    {},
    element("span", {}, `${name}: ${head}`),
    text && [element("b", {}, text), tail],
  );
}
