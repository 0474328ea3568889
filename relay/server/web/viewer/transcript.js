// Draws the conversation, and decides which part of it is in view. It redraws only the items that have changed.

import { showPlan } from "./dock.js";
import { byId, setChildren, setText } from "./dom.js";
import { viewOf } from "./items.js";
import { highlight } from "./matches.js";
import { ScrollPin } from "./pacing.js";
import { SubAgents, isAboutSubAgent } from "./sub-agents.js";

const HOLD_MILLISECONDS = 10_000;

const [scroller, asking] = ["scroller", "asking"].map(byId);
const pin = new ScrollPin(scroller, offerLatest);
const subAgents = new SubAgents();
let views = new Map();
/** While a place is being held in view, this says how far it is from where it should be. */
let drift = null;
let holdTimer;

// Stop following the end when the user expands an item, so that the item stays under the pointer.
scroller.addEventListener("click", ({ target }) => {
  if (target.closest("summary") && scroller.scrollHeight > scroller.clientHeight) pin.pinned = false;
});
new ResizeObserver(() => drift && scrollBy(drift())).observe(byId("column"));
for (const name of ["wheel", "pointerdown", "keydown"]) addEventListener(name, release, { passive: true });
asking.addEventListener("scroll", hintAtMore);
new ResizeObserver(hintAtMore).observe(asking);

export function clear() {
  showItems([], {});
  showPlan([], false);
  highlight([], []);
  setText(byId("activity"), "");
  toEnd();
}

export function toEnd() {
  release();
  pin.toEnd();
}

/** An open request is shown above the prompt box, where scrolling cannot hide it. Once answered, it joins the rest. */
export function showItems(items, context) {
  const before = views;
  views = new Map();
  const [settled, open] = [[], []];
  const lastEnding = items.findLastIndex((item) => item.type === "ending");
  const outcomes = context.path?.outcomes;
  subAgents.begin();
  for (const [index, item] of items.entries()) {
    const over = index < lastEnding;
    const node = isAboutSubAgent(item) ? null : draw(item, over);
    const outer = subAgents.place(item, node, over);
    if (outer) (item.open ? open : settled).push(outer);
  }
  subAgents.finish();
  // An open request shows its tool call's diff, so the call itself need not.
  const askedAbout = new Set(items.filter((item) => item.open).map((item) => views.get(item.key).tool));
  for (const view of views.values()) view.setAskedAbout?.(askedAbout.has(view.item));
  setChildren(asking, open);
  setChildren(byId("items"), settled);
  byId("later").hidden = !context.path?.hasLater;
  offerLatest();
  if (open.length) hintAtMore();

  function draw(item, over) {
    const view = before.get(item.key) ?? viewOf(item, context);
    const outcome = outcomes.get(item);
    const isSameOutcome = view.outcome?.status === outcome?.status && view.outcome?.output === outcome?.output;
    if (view.item !== item || view.over !== over || !isSameOutcome) view.update?.(item, over, outcome);
    view.updateControls?.(context, item);
    views.set(item.key, Object.assign(view, { item, over, outcome }));
    return view.node;
  }
}

/** Runs `draw`, which adds to the top, without moving what is being read. */
export function addingAbove(draw) {
  const fromEnd = scroller.scrollHeight - scroller.scrollTop;
  draw();
  scroller.scrollTop = scroller.scrollHeight - fromEnd;
}

export function addingBelow(draw) {
  const top = scroller.scrollTop;
  scroller.focus({ preventScroll: true }); // The button that has the focus may go.
  pin.set(false);
  draw();
  scroller.scrollTop = top;
}

/** Runs `draw`, which shows another branch. The prompt of the turn `sibling` takes the place of that of `fork`. */
export function replacingPrompt(fork, sibling, draw) {
  const arrowsOf = (turn) => views.get(String(turn))?.node.querySelector(".branches");
  const top = arrowsOf(fork)?.getBoundingClientRect().top;
  const hadFocus = arrowsOf(fork)?.contains(document.activeElement);
  highlight([], []);
  draw();
  const arrows = arrowsOf(sibling);
  if (!arrows) return;
  hold(() => arrows.getBoundingClientRect().top - (top ?? middle()));
  const usable = [...arrows.querySelectorAll("button:enabled")];
  if (hadFocus) (usable.at(sibling < fork ? 0 : -1) ?? scroller).focus({ preventScroll: true });
}

/** Highlights the words in a turn's messages, and scrolls to them, or else to the turn's start. */
export function showMatch(items, words) {
  const nodesOf = (some) => some.map(({ key }) => views.get(key)?.node).filter(Boolean);
  const range = highlight(nodesOf(items.filter(({ type }) => type === "user" || type === "agent")), words);
  const node = range?.startContainer.parentElement ?? nodesOf(items)[0];
  if (!node) return release();
  node.scrollIntoView({ block: "center" }); // This has the browser lay out that part of a very long text.
  // An answer that still grows replaces its last paragraphs, and there is then nothing left to hold.
  hold(() => (node.isConnected ? (range ?? node).getBoundingClientRect().top - middle() : 0));
}

/** Scrolls to a place, and keeps it there while images around it load, or until the user does anything. */
function hold(distance) {
  release();
  holdTimer = setTimeout(release, HOLD_MILLISECONDS);
  scrollBy((drift = distance)());
}

function release() {
  clearTimeout(holdTimer);
  drift = null;
}

function scrollBy(pixels) {
  scroller.scrollTop += pixels;
  pin.set(scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 1);
}

const middle = () => scroller.getBoundingClientRect().top + scroller.clientHeight / 2;

function offerLatest() {
  byId("latest").hidden = pin.pinned && byId("later").hidden;
}

/** A request's buttons stay in view, so nothing else would show that it goes on below them. */
function hintAtMore() {
  asking.classList.toggle("has-more", asking.scrollHeight - asking.scrollTop - asking.clientHeight > 4);
}
