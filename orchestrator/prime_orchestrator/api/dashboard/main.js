// Follows the address bar, asks the API again every few seconds, and says when the pool is not at work.

import { Refusal, get, latest } from "./api.js";
import { el, fill } from "./dom.js";
import { exact, foreign, onChain, pill, plural, time } from "./format.js";
import { missing, panelsFor } from "./views.js";

const REFRESH_MS = 5000;
const part = (selector) => document.querySelector(selector);

let panels = null;
let round = 0;
let timer;
let heardAt = null;

function state({ status, pool }) {
  if (status.state === "finished") return pill("Finished");
  if (pool.status === "closed") return pill("Closed");
  if (status.mode === "draining") return pill("Draining", "warn");
  if (status.mode === "paused" || pool.status === "paused") return pill("Paused", "warn");
  return status.state === "training" ? pill("Training", "good") : pill("Starting", "warn");
}

function warnings({ status, pool }) {
  const atWork = status.state !== "finished" && pool.status !== "closed";
  const still = "No new work is leased. Work under way is still checked and paid.";
  return [
    !pool.chain_readable && "The orchestrator cannot read the chain. Stakes and cases may be out of date.",
    pool.status !== "open" && `The pool is ${pool.status} on chain. ${still}`,
    status.mode === "paused" && `The operator has paused the run. ${still}`,
    status.mode === "draining" && `The operator is draining the run. ${still}`,
    status.breaker_tripped && "Many owners with a clean record are failing at once, so the breaker has tripped.",
    status.held_nodes > 0 && `Accusations against ${plural(status.held_nodes, "node")} wait for the operator.`,
    status.state === "starting" && "The trainer has not published the first policy yet.",
    atWork &&
      status.queue > 0 &&
      !pool.validators_present &&
      `No validator is online to check ${plural(status.queue, "submission")}.`,
    status.stop_reason,
  ].filter(Boolean);
}

function frame(trouble) {
  const { pool } = latest;
  document.body.classList.toggle("offline", Boolean(trouble));
  fill(
    part("#notices"),
    trouble ? el("p.notice.bad", trouble) : warnings(latest).map((text) => el("p.notice.warn", text)),
  );
  fill(
    part("#pool"),
    pool && [el("b", `Pool ${pool.id}`), foreign(pool.model)],
    trouble ? pill("Offline", "bad") : state(latest),
  );
  if (!pool) return;
  document.title = `Pool ${pool.id} · prime-swarm`;
  const terms = [
    `${exact(pool.price_per_token)} SWARM a token`,
    `Least stake ${exact(pool.min_stake)} SWARM`,
    `Chain ${pool.chain_id}${pool.explorer_url ? "" : ", no explorer"}`,
    ["Operator ", onChain("address", pool.operator)],
    ["Staking ", onChain("address", pool.staking_contract)],
    ["Rewards ", onChain("address", pool.rewards_contract)],
  ];
  fill(
    part("#terms"),
    terms.map((term) => el("span", [term])),
  );
}

function mount(chosen) {
  part("main").replaceChildren(...chosen.map((panel) => panel.element));
  return chosen;
}

/** One request at a time, which is how the API serves a client anyway. A newer round ends this one. */
async function refresh() {
  const mine = ++round;
  clearTimeout(timer);
  try {
    Object.assign(latest, { status: await get("status"), pool: await get("pool") });
    if (mine !== round) return;
    if (!heardAt || !document.body.classList.contains("offline")) frame();
    const chosen = panels ?? (await panelsFor(location.hash));
    if (mine !== round) return;
    panels ??= mount(chosen);
    for (const panel of chosen) if (mine === round) await panel.load();
    heardAt = Date.now() / 1000;
    frame();
  } catch (error) {
    if (mine !== round) return;
    if (error instanceof Refusal && error.status === 404 && latest.pool) {
      panels = null; // the next round asks again: a node that has just staked appears within seconds
      mount(missing(error.message));
      frame();
    } else {
      const cause = error instanceof Refusal ? error.message : "The orchestrator does not answer.";
      frame(`${cause} ${heardAt ? `These figures are from ${time(heardAt)}. ` : ""}This page keeps trying.`);
      console.warn(error);
    }
  }
  if (mine === round && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

part("#find").addEventListener("input", (event) => event.target.setCustomValidity(""));
part("#find").addEventListener("submit", (event) => {
  event.preventDefault();
  const input = event.target.elements.query;
  // It takes no submission's hash: a private key looks the same, and would be sent to the operator.
  const [, hex] = /^(?:0x)?([0-9a-f]{40})$/i.exec(input.value.trim()) ?? [];
  if (!hex) {
    input.setCustomValidity("Enter a public address: 0x and 40 hex digits.");
    input.reportValidity();
    return;
  }
  input.value = "";
  location.hash = `#/address/0x${hex}`;
});

addEventListener("hashchange", () => {
  panels = null;
  part("main").replaceChildren();
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
