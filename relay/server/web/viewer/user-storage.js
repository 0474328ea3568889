// Keeps what belongs to the user of this tab, such as drafts, over a reload. All of it goes when the user changes.

const PREFIX = `acp-relay user ${location.pathname} `;

let user = new AbortController();

/** One stored value. Its `signal` aborts when its user has gone, and from then on it stores nothing. */
export function slot(name) {
  const { signal } = user;
  return {
    signal,
    read: () => JSON.parse(sessionStorage.getItem(PREFIX + name)),
    /** Null removes the value. Returns false if it did not fit: a browser has room for a few megabytes. */
    write(value) {
      if (signal.aborted) return true;
      try {
        if (value === null) sessionStorage.removeItem(PREFIX + name);
        else sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
  };
}

/** Returns a function that gives the same object for the same name, until the user changes. */
export function onePerName(make) {
  const byUser = new WeakMap();
  return (name) => {
    const made = byUser.get(user) ?? byUser.set(user, new Map()).get(user);
    return made.get(name) ?? made.set(name, make(name)).get(name);
  };
}

/** Call this with each token's subject. A token with no subject names nobody, so it counts as the same user. */
export function setUser(subject) {
  if (!subject) return;
  if ((slot("subject").read() ?? subject) !== subject) forgetUser();
  slot("subject").write(subject);
}

export function forgetUser() {
  user.abort();
  user = new AbortController();
  for (const name of Object.keys(sessionStorage)) if (name.startsWith(PREFIX)) sessionStorage.removeItem(name);
}
