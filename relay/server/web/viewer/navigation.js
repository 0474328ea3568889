// Moves through an open session: to another branch, to earlier or later turns, and to a search's match.
// It keeps the address true to the branch that is shown.

import { byId } from "./dom.js";
import { amendAddress, turnParameter } from "./page.js";
import { attempt } from "./problems.js";
import { search } from "./search.js";
import * as transcript from "./transcript.js";

/** The view that the address asks for. If it names no branch, the branch of the turn `usualLeaf` is shown. */
export function viewInAddress(usualLeaf) {
  const anchor = turnParameter("turn");
  return { leaf: turnParameter("branch") ?? anchor ?? usualLeaf, anchor };
}

export class Navigation {
  #stream;
  #draw;
  #signal;
  #drawnPath = null;

  /** `draw()` draws the whole page at once. */
  constructor(stream, draw, signal) {
    [this.#stream, this.#draw, this.#signal] = [stream, draw, signal];
    byId("earlier").onclick = () => this.#showEarlier();
    byId("later").onclick = () => this.#showLater();
    byId("latest").onclick = () => {
      this.showEnd();
      byId("scroller").focus();
    };
  }

  /** Draws the page. If the stream has loaded a new path, this also sets the address and the place in view. */
  redraw() {
    if (this.#signal.aborted) return;
    const { path, view } = this.#stream;
    if (!path || path === this.#drawnPath) return this.#draw();
    this.#drawnPath = path;
    const isMatch = view.anchor && !view.fork;
    amendAddress({ branch: path.isLatest ? null : path.lastTurn, turn: isMatch ? view.anchor : null });
    if (view.fork) return transcript.replacingPrompt(view.fork, view.anchor, this.#draw);
    this.#draw();
    transcript.showMatch(isMatch ? path.itemsOf(view.anchor) : [], search.words);
  }

  /** Shows the branch of `sibling` in place of that of the turn `fork`. With neither, it shows the latest branch. */
  switchTo(sibling = null, fork = null) {
    amendAddress({ branch: sibling, turn: null });
    this.#stream.show({ leaf: sibling, anchor: sibling, fork });
    if (sibling) return;
    byId("scroller").focus({ preventScroll: true });
    transcript.toEnd();
  }

  showEnd() {
    if (this.#signal.aborted) return;
    amendAddress({ turn: null });
    if (this.#stream.path?.hasLater) {
      this.#stream.path.moveToEnd();
      this.redraw();
    }
    transcript.toEnd();
  }

  async #showEarlier() {
    const button = byId("earlier");
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = true;
    await attempt(() => this.#stream.path.showEarlier(this.#signal));
    button.ariaDisabled = false;
    transcript.addingAbove(() => this.redraw());
  }

  #showLater() {
    this.#stream.path.showLater();
    transcript.addingBelow(() => this.redraw());
  }
}
