// Paths are relative, so that a proxy may serve the page under any prefix.

const TIMEOUT_MS = 15_000;

/** A request that failed. `status` is that of the orchestrator's own refusal, or 0 if none came. */
export class Failure extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export async function get(route, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  let response, body;
  try {
    response = await fetch(`v1/${route}?${search}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    body = await response.json();
  } catch {
    throw new Failure(0, response?.ok === false ? `The server gave HTTP ${response.status}.` : "No answer came.");
  }
  if (!response.ok) throw new Failure(response.status, body?.detail ?? `The server gave HTTP ${response.status}.`);
  return body;
}

/** The last answer of each route that `shared` has asked, for what may do without it. */
export const latest = {};
const asked = new Map();

/** For a route that several parts need: it is asked once a round. */
export function shared(route) {
  if (!asked.has(route)) {
    const entry = { pending: true };
    entry.answer = get(route)
      .then((answer) => (latest[route] = answer))
      .finally(() => (entry.pending = false));
    asked.set(route, entry);
  }
  return asked.get(route).answer;
}

export function beginRound() {
  for (const [route, entry] of asked) if (!entry.pending) asked.delete(route);
}
