// Searches the user's sessions by words, and holds the results. Each result is a session's document with a `match`.

import { relay } from "./access.js";
import { emit, on } from "./page.js";
import { describeError } from "./problems.js";

const PAGE = 50;

export const search = { query: "", words: [], results: [], isRunning: false, hasMore: false, problem: "" };

let running = new AbortController();
/** The results that have not been taken yet, and the one that was read ahead to learn whether there are more. */
let coming = null;
let readAhead = [];

/** Starts a search, or with no words ends it. The last results stay in view until the first new one has come. */
export function searchFor(query) {
  running.abort();
  running = new AbortController();
  const words = query.split(/\s+/).filter(Boolean);
  Object.assign(search, { query, words, isRunning: false, hasMore: false, problem: "" });
  [coming, readAhead] = [words.length ? relay.searchSessions(query, { signal: running.signal }) : null, []];
  if (!coming) search.results = [];
  return readPage([]);
}

export const searchFurther = () => readPage(search.results);

export function clearSearch() {
  search.results = [];
}

async function readPage(earlier) {
  const [{ signal }, source] = [running, coming];
  if (!source || search.isRunning) return emit();
  const found = [...earlier, ...readAhead];
  const wanted = earlier.length + PAGE;
  Object.assign(search, { isRunning: true, hasMore: false });
  emit();
  try {
    for (let next; !(next = await source.next()).done && !signal.aborted; ) {
      if (found.length >= wanted) {
        [readAhead, search.hasMore] = [[next.value], true];
        break;
      }
      found.push(next.value);
      search.results = found;
      emit();
    }
  } catch (error) {
    if (!signal.aborted) search.problem = describeError(error).replace(/^"q"/, "A search");
  }
  if (signal.aborted) return;
  Object.assign(search, { results: found, isRunning: false });
  emit();
}

on("session", ({ sessionId, document }) => {
  const index = search.results.findIndex((each) => each.sessionId === sessionId);
  if (index >= 0) search.results.splice(index, 1, ...(document ? [{ ...search.results[index], ...document }] : []));
});
on("recovery", () => search.problem && searchFor(search.query));
