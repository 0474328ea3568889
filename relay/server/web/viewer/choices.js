// Holds the options that the user has picked and the relay has not stored yet, such as a model.
//
// They belong to one session, or to the new sessions of one pool, and outlast a reload and a look at another
// session. No prompt is sent before they are stored, so the agent never gets other options than the page shows.

import { relay } from "./access.js";
import { noLongerOffered } from "./options.js";
import { emit } from "./page.js";
import * as pools from "./pools.js";
import { applyChange } from "./session-list.js";
import { onePerName, slot } from "./user-storage.js";

export const choicesOfPool = onePerName((pool) => new Choices(`pool ${pool}`));
export const choicesOfSession = onePerName((sessionId) => new SessionChoices(sessionId));

class Choices {
  #slot;

  constructor(name) {
    this.#slot = slot(`choices ${name}`);
    this.signal = this.#slot.signal;
    this.values = this.#slot.read() ?? {};
  }

  set(id, value) {
    this.#replace({ ...this.values, [id]: value });
  }

  remove(ids) {
    this.#replace(Object.fromEntries(Object.entries(this.values).filter(([id]) => !ids.includes(id))));
  }

  #replace(values) {
    this.values = values;
    this.#slot.write(Object.keys(values).length ? values : null);
    emit();
  }
}

class SessionChoices extends Choices {
  #sessionId;
  #saving = null;

  constructor(sessionId) {
    super(`session ${sessionId}`);
    this.#sessionId = sessionId;
  }

  /** Whether storing them has failed, or was cut off by a reload. */
  get areUnsaved() {
    return !this.#saving && Object.keys(this.values).length > 0;
  }

  /** Stores them in the session, after any request that is in flight. It fails if that request does. */
  save() {
    const saving = Promise.resolve(this.#saving).then(() => this.#patch());
    this.#saving = saving;
    return saving.finally(() => {
      if (this.#saving === saving) this.#saving = null;
      emit();
    });
  }

  async #patch() {
    const { values: config, signal } = this;
    if (!Object.keys(config).length) return;
    const forget = () => this.remove(Object.keys(config).filter((id) => this.values[id] === config[id]));
    try {
      const reader = relay;
      const document = await reader.updateSession(this.#sessionId, { config }, { signal });
      if (reader === relay) applyChange(this.#sessionId, document);
      forget();
    } catch (error) {
      if (error.code === "not_offered") pools.load();
      // A choice that the relay has refused would be refused again before every prompt.
      if (error.status >= 400 && error.status < 500 && ![401, 408, 429].includes(error.status)) forget();
      throw error;
    }
  }
}

/**
 * Call this before a prompt. It resolves to the ids in `config` that the pool no longer offers. If the page has
 * not yet told the user about one of them, it throws instead, so that the user decides whether to go on.
 */
export async function withdrawnFrom(poolName, config) {
  if (!Object.keys(config).length) return [];
  const known = noLongerOffered(pools.poolNamed(poolName), config);
  await pools.read();
  const gone = noLongerOffered(pools.poolNamed(poolName), config);
  if (gone.every((id) => known.includes(id))) return gone;
  throw new Error("nothing was sent, because the agent's options have changed. Check them, and send again");
}
