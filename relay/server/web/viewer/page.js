// What the parts of the page share without importing each other: the page's address, and its events.
//
// The address says what is shown, so that a reload or a link shows the same.
//
// Parameter   Holds
// session     the open session
// branch      a turn of the branch that is shown, unless that is the latest branch
// turn        the turn at which the session opens, such as a search's match
// q           the words that are searched for
// agent       the pool for new sessions
//
// Event       Is emitted when
// "change"    something that several views draw has changed, such as the list of sessions or the address
// "session"   a session's document has changed. The detail is its id and its document, which is null once it is gone
// "healthy"   a health check has succeeded, which is every two seconds in a visible tab. The detail is its answer
// "recovery"  an outage has ended, or a stream was found dead, so no open connection can be trusted

const events = new EventTarget();

export const emit = (name = "change", detail) => events.dispatchEvent(new CustomEvent(name, { detail }));

export const on = (name, listener, signal) =>
  events.addEventListener(name, ({ detail }) => listener(detail), { signal });

export const queryParameter = (name) => new URLSearchParams(location.search).get(name) || null;

export function turnParameter(name) {
  const turn = Number(queryParameter(name));
  return Number.isSafeInteger(turn) && turn > 0 ? turn : null;
}

/** The address of a session, or with null of the page for a new one. It keeps the pool and the search. */
export const addressOf = (session, turn) =>
  addressWith({ agent: queryParameter("agent"), q: queryParameter("q"), session, turn });

/** Changes some parameters of the present address, and adds no entry to the history. Null removes one. */
export function amendAddress(changes) {
  const address = addressWith({ ...Object.fromEntries(new URLSearchParams(location.search)), ...changes });
  if (address === location.pathname + location.search) return;
  history.replaceState(history.state, "", address);
  emit();
}

function addressWith(parameters) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  return `${location.pathname}?${query}`.replace(/\?$/, "");
}
