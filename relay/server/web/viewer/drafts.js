// A draft is what the user has typed or attached and the relay has not yet accepted. It survives a reload.

import { randomId } from "./dom.js";
import { onePerName, slot } from "./user-storage.js";

export const draftNamed = onePerName((name) => new Draft(name));

class Draft {
  #text;
  #rest;
  /** As uploads.js describes them. */
  attachments = [];
  /** The last turn of the branch that the draft was written under. */
  branch = null;
  /** The idempotency key. A prompt that seemed to fail may have arrived, so it stays until one is confirmed. */
  key = randomId();
  /** What has been sent with that key, as sending.js records it. */
  tried = null;
  /** The request that is in flight, or was when the page was left. */
  sending = null;
  /** Why it was not sent, if that came to light while the user was in another session. */
  error = null;

  constructor(name) {
    [this.#text, this.#rest] = [slot(`text ${name}`), slot(`draft ${name}`)];
    this.text = this.#text.read() ?? "";
    Object.assign(this, this.#rest.read());
  }

  /** It aborts when another user takes over the tab. */
  get signal() {
    return this.#text.signal;
  }

  get isEmpty() {
    return !this.text.trim() && !this.attachments.length;
  }

  /** The text is stored apart from the attachments, which are too large to write again at every keystroke. */
  type(text) {
    this.text = text;
    this.#text.write(text || null);
  }

  change(fields = {}) {
    const { attachments, branch, key, tried, sending } = Object.assign(this, fields);
    const rest = { attachments, branch, key, tried, sending };
    if (this.#rest.write(this.isEmpty ? null : rest)) return;
    this.#rest.write({ ...rest, attachments: attachments.map(withoutContent) });
  }

  renewKey() {
    this.change({ key: randomId(), tried: null, sending: null });
  }

  discard() {
    this.type("");
    this.attachments = [];
    this.renewKey();
  }
}

/** Content that does not fit lasts only as long as the page. The name stays, so that the user is asked for it. */
function withoutContent({ data, block, ...described }) {
  return block?.type === "resource_link" ? { ...described, block } : described;
}
