// The page's address holds the open session and the agent for new ones, so a reload or a link keeps both.

export const inAddress = (name) => new URLSearchParams(location.search).get(name) || null;

export function addressOf(sessionId, agent = inAddress("agent")) {
  const query = new URLSearchParams(
    Object.entries({ agent, session: sessionId }).filter(([, value]) => value),
  );
  return `${location.pathname}?${query}`.replace(/\?$/, "");
}
