// The page: a sidebar, and the chat that the address names.

import { generateId } from "ai";
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";
import { Conversation } from "./conversation.jsx";
import { chatIdOf, useSessions } from "./sessions.js";
import { Sidebar } from "./sidebar.jsx";

/** A chat has its id before its first message, so no second click or retry can make another. */
function chatId() {
  if (!/^#[\w-]+$/.test(location.hash)) history.replaceState(null, "", `#${generateId()}`);
  return location.hash.slice(1);
}

function App() {
  const [id, setId] = useState(chatId);
  const { sessions, offline } = useSessions();
  useEffect(() => void (window.onhashchange = () => setId(chatId())), []);
  return (
    <>
      <Sidebar openId={id} sessions={sessions} />
      <Conversation key={id} id={id} session={sessions.find((each) => chatIdOf(each) === id)} offline={offline} />
    </>
  );
}

createRoot(document.getElementById("app")).render(<App />);
