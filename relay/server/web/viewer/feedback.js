// The thumbs under an answer, the user's comment on it, and what other users have said of it.

import { allowed } from "./access.js";
import { element, setChildren } from "./dom.js";

const VERDICTS = new Map([
  [1, "Good answer"],
  [-1, "Bad answer"],
]);

/**
 * Returns the `buttons`, which stand in the line that ends a turn, and the `notes` for below that line.
 * `show(feedback, rate)` takes the turn's list, and `rate(given)`, which is missing for a user who may only read.
 */
export function feedbackView() {
  const [buttons, notes] = [element("span.feedback"), element("div.feedback-notes")];
  let [shown, own, rate, form] = [[], undefined, undefined, null];
  let saving = Promise.resolve();
  /** Changes go one after another, and each is worked out from the one before, so the last click wins. */
  const save = (change) => (saving = saving.then(() => rate && rate(change())));

  const thumbs = [...VERDICTS].map(([rating, verdict]) =>
    element(`button.quiet.icon.${rating > 0 ? "thumb-up" : "thumb-down"}`, {
      ariaLabel: verdict,
      title: verdict,
      value: rating,
      onclick: ({ detail }) =>
        detail > 1 || save(() => (own?.rating === rating ? null : { rating, comment: own?.comment ?? null })),
    }),
  );
  const comment = element("button.quiet", { onclick: openForm });

  function openForm() {
    const input = element("input", { ariaLabel: "Comment", placeholder: "What was good or bad?", value: own.comment ?? "" });
    async function onsubmit(event) {
      event.preventDefault();
      if (await save(() => own && { rating: own.rating, comment: input.value.trim() || null })) closeForm();
    }
    const cancel = element("button", { type: "button", onclick: closeForm }, "Cancel");
    form = element("form.actions", { onsubmit }, input, element("button", {}, "Save comment"), cancel);
    form.addEventListener("keydown", ({ key }) => key === "Escape" && closeForm());
    draw();
    input.focus();
  }

  function closeForm() {
    form = null;
    draw();
    comment.focus();
  }

  function draw() {
    const [feedback] = shown;
    own = rate ? feedback.find(({ subject }) => subject === (allowed().subject || null)) : undefined;
    if (!own) form = null;
    for (const thumb of thumbs) thumb.ariaPressed = Number(thumb.value) === own?.rating;
    comment.textContent = own?.comment ? "Edit comment" : "Add a comment";
    setChildren(buttons, rate ? [...thumbs, ...(own && !form ? [comment] : [])] : []);
    const said = feedback.filter((each) => each !== own || (each.comment && !form)).map(note);
    setChildren(notes, form ? [...said, form] : said);
  }

  function note(each) {
    const who = each === own ? "Your comment" : `${VERDICTS.get(each.rating)}, says ${each.subject ?? "a user"}`;
    return element("p.hint", {}, each.comment ? `${who}: ${each.comment}` : who);
  }

  function show(feedback, nextRate) {
    rate = nextRate;
    if (feedback === shown[0] && Boolean(rate) === shown[1]) return;
    shown = [feedback, Boolean(rate)];
    draw();
  }
  return { buttons, notes, show };
}
