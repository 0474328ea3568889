// Sends an open session's prompts: with the options that the user has picked, and on the branch that is shown.

import { relay } from "./access.js";
import { choicesOfSession, withdrawnFrom } from "./choices.js";
import * as sessionList from "./session-list.js";

export class Prompter {
  #sessionId;
  #stream;
  /** The older path that a prompt has made the latest, even before the stream has shown that prompt. */
  #continued = null;
  /** The user's last prompt that has named a parent. Its `id` is undefined while it is in flight. */
  #branching = null;
  /** Whether the user has picked a branch since they last sent a prompt. They then want to stay there. */
  #hasPicked = false;

  constructor(sessionId, stream) {
    [this.#sessionId, this.#stream] = [sessionId, stream];
  }

  /** Without a parent, the prompt would follow the latest turn, which may be on another branch. */
  options = async () => {
    const path = await this.#stream.chosenPath();
    return path && !path.isLatest && path !== this.#continued ? { parent: path.lastTurn } : {};
  };

  /** Call this before each prompt. It stores the user's choices, and removes those that the pool no longer offers. */
  prepare = async () => {
    this.#hasPicked = false;
    const choices = choicesOfSession(this.#sessionId);
    const { sessionId, document } = sessionList.watched;
    const { agent, config } = (sessionId === this.#sessionId && document) || {};
    const chosen = { ...config, ...choices.values };
    const [gone] = await Promise.all([withdrawnFrom(agent, chosen), choices.save()]);
    for (const id of gone) choices.set(id, null);
    await choices.save();
    return this.#sessionId;
  };

  async prompt(prompt, options) {
    if (options.parent === undefined) return void (await relay.prompt(this.#sessionId, prompt, options));
    const path = this.#hasPicked ? null : this.#stream.path;
    const own = (this.#branching = { id: undefined });
    try {
      const { turn, queued } = await relay.prompt(this.#sessionId, prompt, options);
      [own.id, this.#continued] = [turn ?? queued, path];
      // If this was a repeat, the stream may have passed the prompt already.
      if (!this.#hasPicked && this.#stream.path?.lastTurn < turn) this.#stream.show({});
    } finally {
      own.id ??= null;
    }
  }

  async unqueue(queued) {
    await relay.unqueue(this.#sessionId, queued);
    if (this.#branching?.id === queued) this.#continued = null;
  }

  /** Call this when the user picks a branch. That overrides their wish to see a prompt which is still on its way. */
  notePick() {
    this.#hasPicked = true;
  }

  /** Whether the user wants to see the prompt in this event of the stream, or undefined if it is not theirs. */
  wants({ frame, offset }) {
    const own = this.#branching;
    return own && [undefined, frame.id, offset].includes(own.id) ? !this.#hasPicked : undefined;
  }
}
