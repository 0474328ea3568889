// The page's access to the relay: its address, the user's tokens, and a sentence for each way that a request can fail.

import { Relay, RelayError } from "acp-relay-client";

export const { user, relay: url } = document.getElementById("app").dataset;
export const agent = "webchat";
export const relay = new Relay(url, { token });

/** All windows share one cookie, so the page says whose token it wants. The app refuses if that user has logged out. */
async function token(signal) {
  const response = await fetch(`/token?user=${encodeURIComponent(user)}`, { method: "POST", signal });
  if (response.status === 401) return new Promise(() => location.replace(`/login${location.hash}`));
  if (!response.ok) throw new RelayError("unreachable", "the app gave no token");
  return response.text();
}

export async function fetchWithToken(address, init) {
  const headers = new Headers(init.headers);
  headers.set("Authorization", `Bearer ${await token(init.signal)}`);
  return fetch(address, { ...init, headers });
}

/** Returns a successful response, and throws for any other. The AI SDK would show a refusal's JSON as it is. */
export async function checked(response) {
  if (response.ok) return response;
  const { code = "unreachable", detail } = await response.json().catch(() => ({}));
  throw new RelayError(code, detail, { retryAfter: Number(response.headers.get("Retry-After")) });
}

export function explain(error) {
  if (error.code === "rate_limited") return `You have sent too many messages. Try again in ${error.retryAfter} s.`;
  if (error.code === "too_large") return "It is too large.";
  if (error.code === "unreachable" || error instanceof TypeError) return "The server cannot be reached.";
  if (error.name === "TimeoutError") return "The server did not answer. If many windows are open, close some.";
  return error instanceof RelayError ? `The server refused: ${error.message}.` : error.message;
}
