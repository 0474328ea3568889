// The list of chats, or the results of a search.

import { useEffect, useState } from "react";
import { forgetDrafts, useDrafts } from "./drafts.js";
import { explain, relay, user } from "./relay.js";
import { chatIdOf } from "./sessions.js";

const MOST_RESULTS = 50;

export function Sidebar({ openId, sessions }) {
  const [words, setWords] = useState("");
  const search = useSearch(words.trim());
  const drafts = useDrafts();
  const chats = (search?.sessions ?? sessions).map((session) => ({ id: chatIdOf(session), ...session }));
  // The relay does not know a new chat yet, so this entry is the way back to its draft.
  const unsent = search ? [] : [...drafts.keys()].filter((id) => id !== openId && !chats.some((chat) => chat.id === id));
  return (
    <aside>
      <a className="new" href="#">New chat</a>
      <input type="search" aria-label="Search" placeholder="Search" value={words} onChange={(event) => setWords(event.target.value)} />
      <nav aria-label="Chats">
        {[...unsent.map((id) => ({ id })), ...chats].map(({ id, title, match }) => (
          <a key={id} href={`#${id}`} aria-current={id === openId}>
            {title || (drafts.has(id) ? `Draft: ${drafts.get(id).text}` : "Untitled")}
            {match && <small>{match.snippet}</small>}
          </a>
        ))}
        {search?.note && <small>{search.note}</small>}
      </nav>
      <form method="post" action="/logout" onSubmit={forgetDrafts}>
        <span>{user}</span> <button>Log out</button>
      </form>
    </aside>
  );
}

/** Null without words. The relay searches only the chats that the user's token covers. */
function useSearch(words) {
  const [search, setSearch] = useState(null);
  useEffect(() => {
    if (!words) return setSearch(null);
    const leaving = new AbortController();
    const show = (search) => leaving.signal.aborted || setSearch(search);
    const failed = (error) => ({ sessions: [], note: `The search failed. ${explain(error)}` });
    const timer = setTimeout(() => find(words, leaving.signal).catch(failed).then(show), 250);
    return () => {
      clearTimeout(timer);
      leaving.abort();
    };
  }, [words]);
  return search;
}

async function find(words, signal) {
  const sessions = [];
  for await (const session of relay.searchSessions(words, { signal })) {
    if (sessions.length === MOST_RESULTS) return { sessions, note: "There are more. Add a word to narrow the search." };
    sessions.push(session);
  }
  return { sessions, note: sessions.length ? null : "No chat has these words." };
}
