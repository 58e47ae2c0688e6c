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

const TONES = { training: "good", finished: "plain", closed: "plain", ending: "plain" };
const STOPPED = ["blocked", "stalled", "halted", "unknown"];

function state({ state: name, ready }) {
  const tone = !ready || STOPPED.includes(name) ? "bad" : (TONES[name] ?? "warn");
  return pill(name[0].toUpperCase() + name.slice(1), tone);
}

function notices({ health, status }) {
  const stopped = STOPPED.includes(health.state);
  const cause = (it) =>
    el(`p.notice.${stopped && it.stops ? "bad" : "warn"}`, it.text, it.advice && [" ", el("span.advice", it.advice)]);
  return [
    health.stalled_since && el("p.notice.bad", `The run has made no step since ${time(health.stalled_since)}.`),
    health.causes.map(cause),
    status?.breaker_tripped &&
      el("p.notice.warn", "Many owners with a clean record are failing at once, so the breaker has tripped."),
    status?.held_nodes > 0 &&
      el("p.notice.warn", `Accusations against ${plural(status.held_nodes, "node")} wait for the operator.`),
  ];
}

function frame(trouble) {
  const { health, pool } = latest;
  document.body.classList.toggle("offline", Boolean(trouble));
  fill(part("#notices"), trouble && el("p.notice.bad", trouble), health && notices(latest));
  fill(
    part("#pool"),
    pool && [el("b", `Pool ${pool.id}`), foreign(pool.model)],
    health ? state(health) : pill("Offline", "bad"),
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

/** One request at a time, since the API makes one report at a time anyway. A newer round ends this one. */
async function refresh() {
  const mine = ++round;
  clearTimeout(timer);
  let health = null;
  try {
    health = await get("health"); // first, since it comes even when the database cannot be read
    Object.assign(latest, { health, status: await get("status"), pool: await get("pool") });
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
      latest.health = health;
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
