// The pool's charter, its runs, and one run's outcome and shares.

import { get, latest, shared } from "../api.js";
import { command, deploymentFlags } from "../commands.js";
import { el } from "../dom.js";
import { count, every, foreign, percent, plural, rough, swarm, time } from "../format.js";
import { runs, shares, standing } from "../lists/runs.js";
import { panel, subject } from "../panel.js";
import { facts, head, heading, missing } from "../parts.js";

/** Null for a pool that has none. */
export function charter({ charter: it, cap }) {
  if (!it) return null;
  return el(
    "section.card.terms.charter",
    head("The charter", "Every run of this pool keeps to it. Its hash is on chain, and each node checks."),
    facts({
      Price: `At least ${swarm(it.min_price_per_token)} for each token`,
      Fraud: it.slash_bps ? `Burns ${percent(it.slash_bps / 10_000)} of a stake` : "Burns nothing",
      Model: `At most ${rough(it.max_parameters)} parameters`,
      "One lease": `At most ${count(it.max_group_size)} completions of ${count(it.max_tokens)} tokens, after a prompt of ${count(it.max_prompt_tokens)}`,
      Settling: cap
        ? `At most ${swarm(cap.amount)} ${every(cap.period_seconds)}, which bounds what a stolen key can take. The operator may change this, and pay above it waits.`
        : el("b.danger", "The operator has set no cap, so nothing can be settled yet."),
    }),
  );
}

export const allRuns = () => [
  heading("Runs"),
  runs(),
  panel(
    "div",
    "the charter",
    async () =>
      charter(await shared("terms")) ??
      el("p.note", "This pool has no charter, so it has one run, and records no shares on chain."),
  ),
];

const hash = (hex) => el("span.mono", hex);

const runFacts = (it) => ({
  State: standing(it),
  Model: it.model !== null && foreign(it.model),
  Price: it.price_per_token && `${swarm(it.price_per_token)} for each accepted token`,
  Accepted: `${plural(it.tokens, "token")}, for ${swarm(it.earned)}`,
  Opened: it.opened_at && time(it.opened_at),
  Rules: hash(it.rules_hash),
});

function record({ run: number, record: it, tokens }) {
  if (!it) return null;
  const { terms } = latest;
  return [
    head("Its record on chain", "Anyone can check it against the list of shares on the pool's relays."),
    facts({
      Finished: time(it.finished_at),
      "Final model": hash(it.model_hash),
      "Shares' root": hash(it.shares_root),
      Tokens: [
        count(it.total_shares),
        it.total_shares !== tokens && el("b.danger", " The pool's books, below, differ."),
      ],
      Check:
        terms &&
        command("prime-contracts", "pool", "share", ["--pool", terms.pool_id, "--run", number], deploymentFlags(terms)),
    }),
  ];
}

export const run = (number) => [
  subject({
    what: `run ${number}`,
    find: () => get(`runs/${number}`),
    missing: missing("No such run"),
    panels: (newest) => [
      heading(`Run ${number}`),
      panel("div.card.story", "the run", () => facts(runFacts(newest()))),
      panel("section.card.record", "its record", () => record(newest())),
      shares({ run: number }),
    ],
  }),
];
