// The lists of epochs, payments and submissions.

import { el } from "../dom.js";
import {
  NONE,
  addressLink,
  amount,
  aside,
  count,
  onChain,
  outcome,
  pill,
  shorten,
  submissionLink,
  time,
} from "../format.js";
import { link } from "../parts.js";
import { number, table, wide } from "../table.js";

export function settlement(it) {
  if (!it.posted) return pill("Posting", "warn");
  return [pill("Settled", "good"), it.tx_hash && aside(onChain("tx", it.tx_hash))];
}

/** A backup lacked it, so only its pay roll is known. Zero would be false. */
export const isRestored = (epoch) => epoch.groups === 0 && epoch.validators_amount === "0";
const known = (cell) => (it) => (isRestored(it) ? NONE : cell(it));

const ON_CHAIN = { title: "On chain", cell: settlement };
const CLOSED = wide("Closed", (it) => time(it.closed_at));
const TOKENS = number(
  "Tokens",
  known((it) => count(it.tokens)),
);

export const epochs = () =>
  table({
    title: "Epochs",
    note: "Each settles accepted work with one root on chain. Open one to see who was paid. Amounts are SWARM.",
    route: "epochs",
    rows: 5,
    empty: "Nothing has been settled yet.",
    columns: [
      { title: "Epoch", cell: (it) => link(`#/epoch/${it.epoch}`, `Epoch ${it.epoch}`) },
      ON_CHAIN,
      number(
        "To owners",
        known((it) => amount(it.amount)),
      ),
      number(
        "To validators",
        known((it) => amount(it.validators_amount)),
      ),
      number(
        "Owners",
        known((it) => count(it.owners)),
      ),
      TOKENS,
      CLOSED,
    ],
  });

/** Of an owner, or of an epoch. */
export function payments(query, options) {
  const open = (it, name, text) => el(name, { href: `#/payment/${it.owner}/${it.epoch}`, title: it.owner }, text);
  return table({
    title: "Payments",
    note: "Open one to see its submissions. Amounts are SWARM.",
    route: "payments",
    query,
    rows: query.owner ? 5 : 20,
    empty: query.owner
      ? "No epoch has paid this owner yet."
      : "The pool has no record of a payment to an owner in this epoch.",
    columns: [
      query.owner
        ? { title: "Epoch", cell: (it) => open(it, "a", `Epoch ${it.epoch}`) }
        : { title: "Owner", cell: (it) => open(it, "a.mono.short", shorten(it.owner)) },
      ON_CHAIN,
      number("Amount", (it) => amount(it.amount)),
      number("Groups", (it) => count(it.groups)),
      TOKENS,
      query.owner && CLOSED,
    ].filter(Boolean),
    ...options,
  });
}

export function paidIn(it) {
  if (it.epoch) return link(`#/payment/${it.owner}/${it.epoch}`, `Epoch ${it.epoch}`);
  return it.outcome === "accept" ? "The next epoch" : NONE;
}

export const submissions = (options) =>
  table({
    title: "Submissions",
    note: "Newest first. Only accepted work is paid. Amounts are SWARM.",
    route: "submissions",
    cursor: "hash",
    empty: "No submissions yet.",
    columns: [
      { title: "Submission", cell: (it) => submissionLink(it.hash) },
      { title: "Verdict", cell: outcome },
      number("Pay", (it) => (it.outcome ? amount(it.pay) : NONE)),
      number("Tokens", (it) => count(it.tokens)),
      { title: "Paid in", cell: paidIn },
      { title: "Node", cell: (it) => addressLink(it.node) },
      wide("Received", (it) => time(it.received_at)),
    ],
    ...options,
  });
