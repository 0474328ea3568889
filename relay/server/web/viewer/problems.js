// Says why the user's last action failed.

import { asSentence, byId, setText } from "./dom.js";
import { on } from "./page.js";
import { showRefusal } from "./sign-in.js";

const OUTAGE_CODES = ["unreachable", "unavailable", "unexpected"];
const SENTENCES = new Map([
  ["unreachable", "The relay cannot be reached."],
  ["not_pending", "Your answer came too late: that request had already been answered or withdrawn."],
  ["not_queued", "That prompt was no longer in the queue: it had already started, or been removed."],
]);

let endsWithOutage = false;

/** The text stays until the user's next action. */
export function showProblem(text) {
  endsWithOutage = false;
  setText(byId("problem"), text);
}

/** An error that an outage has caused goes when the outage ends. */
export function showError(error) {
  if (error.name === "AbortError") return;
  showProblem(describeError(error));
  endsWithOutage = OUTAGE_CODES.includes(error.code);
}

on("recovery", () => endsWithOutage && showProblem(""));

/** Returns an error's text for the user. If a new token would fix the error, this also asks for one. */
export function describeError(error) {
  if (error.code === "unauthorized") showRefusal(error);
  return SENTENCES.get(error.code) ?? asSentence(error.message);
}

/** Runs one of the user's actions and shows its error, if there is one. Resolves to whether it worked. */
export async function attempt(action) {
  showProblem("");
  try {
    await action();
    return true;
  } catch (error) {
    showError(error);
    return false;
  }
}
