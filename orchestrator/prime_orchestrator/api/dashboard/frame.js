// What every page has: the pool's name and state, why it is not at work, and its contracts.

import { latest, shared } from "./api.js";
import { el, fill } from "./dom.js";
import { foreign, onChain, pill, plural, time } from "./format.js";
import * as words from "./words.js";

const part = (selector) => document.querySelector(selector);
const failures = {};
let heardAt = null;

function causes(health) {
  const stopped = words.STOPPED.includes(health.state);
  const cause = (it) =>
    el(`p.notice.${stopped && it.stops ? "bad" : "warn"}`, it.text, it.advice && [" ", el("span.advice", it.advice)]);
  return [
    health.stalled_since && el("p.notice.bad", `The run has made no step since ${time(health.stalled_since)}.`),
    health.causes.map(cause),
  ];
}

const holds = (status) => [
  status.breaker_tripped &&
    el("p.notice.warn", "Many owners with a clean record are failing at once, so the breaker has tripped."),
  status.held_nodes > 0 &&
    el("p.notice.warn", `Accusations against ${plural(status.held_nodes, "node")} wait for the operator.`),
];

function draw() {
  const { health, status, terms } = latest;
  const offline = failures.health?.status === 0 && failures.terms?.status === 0; // one failed route proves nothing
  const since = heardAt ? `These figures are from ${time(heardAt)}. ` : "";
  document.body.classList.toggle("offline", offline);
  fill(
    part("#notices"),
    offline && el("p.notice.bad", `The orchestrator does not answer. ${since}This page keeps trying.`),
    !offline && failures.health && el("p.notice.warn", `Could not load the run's state. ${failures.health.message}`),
    health && causes(health),
    status && holds(status),
  );
  const state = offline ? ["Offline", "bad"] : failures.health ? ["Unknown", "warn"] : health && words.runState(health);
  fill(part("#pool"), terms && [el("b", `Pool ${terms.pool_id}`), foreign(terms.model)], state && pill(...state));
  if (!terms) return;
  document.title = `Pool ${terms.pool_id} · prime-swarm`;
  const named = Object.entries({ Operator: terms.operator, ...terms.contracts });
  fill(
    part("#contracts"),
    el("span", words.chain(terms.chain_id)),
    named.map(([name, address]) => el("span", `${name} `, onChain("address", address))),
  );
}

/** Panels that load before those of the page. */
export const frame = ["health", "terms", "status"].map((route) => ({
  element: part("header"),
  async load() {
    try {
      await shared(route);
      [failures[route], heardAt] = [null, Date.now() / 1000];
    } catch (error) {
      failures[route] = error;
      if (route === "health") delete latest.health; // an old state and an old clock would mislead
    }
    draw();
  },
}));
