// Stores the user's token, and reads what it allows.
// The page uses the token's claims only to decide what to offer. It is the relay that enforces them.

import { Relay } from "../client.js";
import { asText, listOf } from "./dom.js";
import { forgetUser, setUser } from "./user-storage.js";

const base = new URL("..", import.meta.url);
const STORAGE_KEY = `acp-relay token ${base.pathname}`;

let token = sessionStorage.getItem(STORAGE_KEY);
export let relay = relayFor(token);

// A link can hand over a token in its fragment, which no server sees.
const tokenInLink = () => new URLSearchParams(location.hash.slice(1)).get("token");
addEventListener("hashchange", () => tokenInLink() && location.reload());
if (tokenInLink()) {
  setToken(tokenInLink());
  history.replaceState(null, "", location.pathname + location.search);
}

export const hasToken = () => Boolean(token);

export function relayFor(someToken) {
  return new Relay(base, { token: someToken });
}

/** Returns whether the new token only renews the last one, so that what the page has read may stay in view. */
export function setToken(next) {
  const [before, after] = [token, next].map(lastingClaims);
  sessionStorage.setItem(STORAGE_KEY, (token = next));
  relay = relayFor(token);
  setUser(asText(claimsOf(token)?.sub));
  return before !== null && before === after;
}

export function forgetToken() {
  sessionStorage.removeItem(STORAGE_KEY);
  forgetUser();
}

/** What a token says it is for, or null if it does not name its sessions, as one of an identity provider may not. */
export function grantOf(someToken = token) {
  const { scope, sessions, agents } = claimsOf(someToken) ?? {};
  if (!sessions) return null;
  const scopes = (Array.isArray(scope) ? scope.map(asText) : asText(scope).split(/\s+/)).filter(Boolean);
  return { scopes, sessions: listOf(sessions).map(asText), agents: agents && listOf(agents).map(asText) };
}

/** Without a token that can be read, everything is offered, and the relay refuses what is not allowed. */
export function allowed() {
  const { scopes, sessions, agents } = grantOf() ?? { scopes: ["prompt", "admin"], sessions: ["*"] };
  const prompt = scopes.includes("prompt");
  const prefixes = sessions.filter((pattern) => pattern.endsWith("*")).map((pattern) => pattern.slice(0, -1));
  return {
    prompt,
    create: prompt && prefixes.length > 0,
    delete: scopes.includes("admin"),
    prefixes,
    agents,
    subject: asText(claimsOf(token)?.sub),
  };
}

/** The command that makes such a token. Each value is quoted for a shell. */
export function tokenCommand({ scopes, sessions, agents = [], subject, ttl }) {
  const quoted = (text) => (/^[\w.:@-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
  const flags = (name, values) => listOf(values).filter(Boolean).map((value) => ` --${name} ${quoted(String(value))}`);
  const given = { scope: scopes, session: sessions, agent: agents, subject: [subject], ttl: [ttl] };
  return `relay token${Object.entries(given).flatMap((pair) => flags(...pair)).join("")}`;
}

/** A GET that bypasses the client, whose retries would hide an outage. */
export function getOnce(path, signal) {
  const headers = token ? { Authorization: `Bearer ${encodeURI(token)}` } : {};
  return fetch(new URL(path, base), { headers, signal, cache: "no-store" });
}

function lastingClaims(someToken) {
  const claims = claimsOf(someToken);
  return claims && JSON.stringify({ ...claims, exp: 0, iat: 0, nbf: 0, jti: 0 });
}

function claimsOf(someToken) {
  try {
    const payload = atob(someToken.split(".")[1].replaceAll("-", "+").replaceAll("_", "/"));
    return JSON.parse(new TextDecoder().decode(Uint8Array.from(payload, (each) => each.charCodeAt(0))));
  } catch {
    return null;
  }
}
