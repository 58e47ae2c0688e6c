// The lists of runs and of shares.

import { el } from "../dom.js";
import { NONE, addressLink, amount, count, foreign, perMillion, percent, pill, time } from "../format.js";
import { link } from "../parts.js";
import { number, table, wide } from "../table.js";

export const runLink = (it) => link(`#/run/${it.run}`, `Run ${it.run}`);

export function standing(it) {
  if (it.record) return pill("Recorded on chain", "good");
  return { current: pill("Current", "good"), next: pill("Next", "warn") }[it.state] ?? pill("Ended, with no record");
}

export const runs = () =>
  table({
    title: "This pool's runs",
    note: "One follows another, and stakes stay. The price is for a million tokens. Amounts are SWARM.",
    route: "runs",
    columns: [
      { title: "Run", cell: runLink },
      { title: "State", cell: standing },
      wide("Model", (it) => (it.model === null ? NONE : foreign(it.model))),
      number("Price", (it) => (it.price_per_token === null ? NONE : amount(perMillion(it.price_per_token)))),
      number("Tokens", (it) => count(it.tokens)),
      number("Earned", (it) => amount(it.earned)),
      wide("Opened", (it) => (it.opened_at ? time(it.opened_at) : NONE)),
    ],
  });

const bar = ({ share }) =>
  el("div.share", el("span", percent(share)), el("div.bar", el("i", { style: { width: `${100 * share}%` } })));

/** Of a run, or of an owner. */
export const shares = (query, options) =>
  table({
    title: "Shares",
    note: "Each owner's accepted tokens, over all that the run accepted. Amounts are SWARM.",
    route: "shares",
    query,
    rows: 20,
    empty: "No work has been accepted.",
    columns: [
      query.owner ? { title: "Run", cell: runLink } : { title: "Owner", cell: (it) => addressLink(it.owner) },
      { title: "Share", cell: bar },
      number("Tokens", (it) => count(it.tokens)),
      number("Earned", (it) => amount(it.earned)),
    ],
    ...options,
  });
