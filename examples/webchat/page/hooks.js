// React hooks for work that should only happen while the user can see the page.

import { useEffect, useState, useSyncExternalStore } from "react";

function onVisibilityChange(listener) {
  document.addEventListener("visibilitychange", listener);
  return () => document.removeEventListener("visibilitychange", listener);
}

const useVisible = () => useSyncExternalStore(onVisibilityChange, () => !document.hidden);

/** Runs `task(signal)` until it succeeds, however long an outage lasts, and again when a dependency changes. */
export function useTask(task, dependencies) {
  const visible = useVisible();
  useEffect(() => {
    if (!visible) return;
    const leaving = new AbortController();
    const attempt = () => leaving.signal.aborted || task(leaving.signal).catch(() => setTimeout(attempt, 2000));
    attempt();
    return () => leaving.abort();
  }, [visible, ...dependencies]);
}

/** Whether `what` has been on screen for half a second, so that a click meant for something else grants nothing. */
export function useSeen(what) {
  const [seen, setSeen] = useState(null);
  const visible = useVisible();
  useEffect(() => {
    setSeen(null);
    const timer = setTimeout(() => setSeen(visible ? what : null), 500);
    return () => clearTimeout(timer);
  }, [what, visible]);
  return seen === what;
}
