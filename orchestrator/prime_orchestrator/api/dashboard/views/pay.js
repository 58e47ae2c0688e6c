// From an epoch, through one owner's payment, down to the verdicts on a submission.

import { Failure, get } from "../api.js";
import { el } from "../dom.js";
import { NONE, addressLink, aside, count, foreign, outcome, plural, swarm, time } from "../format.js";
import { isRestored, paidIn, payments, settlement, submissions } from "../lists/pay.js";
import { runLink } from "../lists/runs.js";
import { panel, subject } from "../panel.js";
import { facts, heading, link, missing } from "../parts.js";
import * as words from "../words.js";

const card = (what, newest, pairs) => panel("div.card.story", what, () => facts(pairs(newest())));

const epochFacts = (it) => ({
  "To owners": isRestored(it)
    ? "Unknown: the pool was restored from an older backup. Its pay roll has each owner's total."
    : [el("b", swarm(it.amount)), aside(`for ${plural(it.tokens, "token")} in ${plural(it.groups, "group")}`)],
  "To validators": !isRestored(it) && swarm(it.validators_amount),
  Run: runLink(it),
  Closed: time(it.closed_at),
  "On chain": settlement(it),
  "Pay roll": el("span.mono", it.leaves_hash),
});

export const epoch = (index) => [
  subject({
    what: `epoch ${index}`,
    find: () => get(`epochs/${index}`),
    missing: missing("No such epoch"),
    panels: (newest) => [
      heading(`Epoch ${index}`),
      card("the epoch", newest, epochFacts),
      payments({ epoch: index }, { total: () => newest().owners }),
    ],
  }),
];

const paymentFacts = (it) => ({
  Amount: [el("b", swarm(it.amount)), aside(`for ${plural(it.tokens, "token")}`)],
  To: el("a.mono", { href: `#/address/${it.owner}` }, it.owner),
  Epoch: [link(`#/epoch/${it.epoch}`, `Epoch ${it.epoch}`), aside(`closed ${time(it.closed_at)}`)],
  "On chain": settlement(it),
});

export function payment(owner, index) {
  const query = { owner, epoch: index };
  async function find() {
    const [it] = await get("payments", query);
    if (it) return it;
    await get(`epochs/${index}`); // says so if it is the epoch that is missing
    throw new Failure(404, `Epoch ${index} has no payment to ${owner}.`);
  }
  const note = "Their pay adds up to the amount. Amounts are SWARM.";
  const panels = (newest) => [
    heading("Payment"),
    card("the payment", newest, paymentFacts),
    submissions({ query, note, rows: 20, total: () => newest().groups }),
  ];
  return [subject({ what: "the payment", find, panels, missing: missing("No such payment") })];
}

const vote = (it) => el("p", addressLink(it.validator), " ", outcome(it), el("span.note.below", time(it.cast_at)));

const submissionFacts = (it) => ({
  Verdict: [outcome(it), it.detail ? el("p", foreign(it.detail)) : null],
  Validators: it.verdicts.length ? it.verdicts.map(vote) : NONE,
  Pay: [it.outcome ? swarm(it.pay) : NONE, aside(plural(it.tokens, "token"))],
  "Paid in": paidIn(it),
  Node: addressLink(it.node),
  Owner: addressLink(it.owner),
  Received: time(it.received_at),
  "Policy version": [count(it.policy_version), aside("of ", runLink(it))],
  Training: it.use ? words.use(it) : NONE,
});

export const submission = (hash) => [
  subject({
    what: "the submission",
    find: () => get(`submissions/${hash}`),
    missing: missing("No such submission"),
    panels: (newest) => [
      heading("Submission", el("p.mono", newest().hash)),
      card("the submission", newest, submissionFacts),
    ],
  }),
];
