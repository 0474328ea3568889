// A long session opens on its last turns. This holds what lies before them, and fetches it on demand.

import { emptyConversation, reduce } from "../client.js";
import { relay } from "./access.js";

export const TURNS_AT_A_TIME = 10;
// One turn can hold thousands of tool calls.
const ITEMS_AT_A_TIME = 300;

export class History {
  #sessionId;
  #items = [];
  #first = null;
  #undrawn = 0;
  #unread = false;

  constructor(sessionId) {
    this.#sessionId = sessionId;
  }

  get hasMore() {
    return this.#unread || this.#undrawn > 0;
  }

  /** Takes the events of the last turns as they come, to learn where those start. */
  note(event) {
    if (event.type === "frame") this.#first ??= event;
  }

  /** The last turns have come. `whole` says that they are known to be the whole log. */
  begin(conversation, whole) {
    this.#unread = !whole && isFull(conversation);
    this.#undrawn = Math.max(0, conversation.items.length - ITEMS_AT_A_TIME);
  }

  /** The items to draw, given the latest. */
  before(items) {
    return this.#items.concat(items).slice(this.#undrawn);
  }

  async loadMore(signal) {
    if (!this.#undrawn) await this.#read(signal);
    this.#undrawn = Math.max(0, this.#undrawn - ITEMS_AT_A_TIME);
  }

  // A compacted frame has its last chunk's offset, so `before` that offset would repeat the other chunks.
  // Hence this reads one turn more, through the first frame that we have, and stops at that frame.
  async #read(signal) {
    const options = { before: this.#first.offset + 1, last: TURNS_AT_A_TIME + 1, compact: true, signal };
    let [earlier, first] = [emptyConversation, null];
    for await (const event of relay.follow(this.#sessionId, options)) {
      if (event.id === this.#first.id) break;
      if (event.type === "frame") first ??= event;
      earlier = reduce(earlier, event);
    }
    if (signal.aborted) return;
    this.#first = first;
    this.#unread = isFull(earlier);
    this.#undrawn = earlier.items.length;
    this.#items = earlier.items.concat(this.#items);
  }
}

/** Whether as many turns came as were asked for, so that there may be more. */
function isFull({ items, running }) {
  const turns = items.filter((item) => item.type === "ending").length + Number(running);
  return turns >= TURNS_AT_A_TIME && items[0].type !== "gap";
}
