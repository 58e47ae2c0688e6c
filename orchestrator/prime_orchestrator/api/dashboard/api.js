// Paths are relative, so that a proxy may serve the page under any prefix.

const TIMEOUT_MS = 15_000;

/** The orchestrator answered, and said no. */
export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export async function get(route, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const response = await fetch(`v1/${route}?${search}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const body = await response.json();
  if (!response.ok) throw new Refusal(response.status, body.detail);
  return body;
}

/** The last answers of /v1/health, /v1/status and /v1/pool, which every view uses. */
export const latest = { health: null, status: null, pool: null };
