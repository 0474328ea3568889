// Holds the pools of workers that the token may use, and what each of them offers.

import { relay } from "./access.js";
import { emit, on } from "./page.js";

const FRESH_MILLISECONDS = 30_000;

export let pools = [];
let loadedAt = 0;

export const poolNamed = (name) => pools.find((pool) => pool.name === name);

export async function read() {
  const reader = relay;
  const { agents } = await reader.listAgents();
  if (reader === relay) pools = agents; // Otherwise they are those of an earlier token.
  emit();
}

export function load() {
  loadedAt = Date.now();
  read().catch(() => (loadedAt = 0)); // The sidebar already shows why the relay cannot be read.
}

export function clear() {
  pools = [];
}

on("healthy", () => (Date.now() - loadedAt > FRESH_MILLISECONDS || !pools.some(({ workers }) => workers)) && load());
