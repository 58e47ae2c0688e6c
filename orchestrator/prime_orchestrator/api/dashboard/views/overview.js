// The pool at a glance: its offer, its training, its members and its money.

import { get, latest, shared } from "../api.js";
import { chart } from "../chart.js";
import { el } from "../dom.js";
import { NONE, amount, aside, count, less, money, outcome, percent, plural, rough, time } from "../format.js";
import { cases, openCases } from "../lists/cases.js";
import { nodes, validators } from "../lists/members.js";
import { epochs } from "../lists/pay.js";
import { shares } from "../lists/runs.js";
import { guard, panel } from "../panel.js";
import { head, tile } from "../parts.js";
import * as words from "../words.js";
import { offer } from "./join.js";

async function progress() {
  const { before, after, policy_version: version, steps, queue } = await shared("status");
  const { health = {} } = latest;
  const scores = [before, after].filter(Boolean).map((it) => it.accuracy.toFixed(2));
  return [
    tile("Policy version", count(version), [
      `of ${plural(steps, "step")}`,
      health.last_step_at && `. Last step ${time(health.last_step_at)}`,
    ]),
    tile(
      before?.reward_parts ? "Held-out reward" : "Held-out accuracy",
      before ? scores.join(" → ") : NONE,
      before ? `${plural(before.problems, "problem")}${after ? "" : ", at the start"}` : "not measured yet",
    ),
    tile("Nodes online", count(health.nodes_online), "and allowed to work"),
    tile("Validators online", count(health.validators_online), `with ${plural(queue, "group")} to check`),
    tile("Verified tokens/s", rough(health.verified_tokens_per_second), "over the last minute"),
  ];
}

async function funds() {
  const pool = await shared("pool");
  const earned = BigInt(pool.earned) + BigInt(pool.validators_earned);
  const waiting = less(earned, pool.root_total);
  return [
    tile("Earned by owners", money(pool.earned), ["and ", amount(pool.validators_earned), " by validators"]),
    tile("Settled on chain", money(pool.root_total), [amount(waiting), " waits for an epoch"]),
    tile("Escrow left", money(less(pool.funded, BigInt(pool.root_total) + waiting)), [
      "of ",
      amount(pool.funded),
      " funded, after all that is earned",
    ]),
  ];
}

const CHARTS = [
  {
    title: "Reward",
    note: "Mean, before filtering",
    field: "task_reward",
    least: () => 1,
    show: (it) => it.toFixed(2),
  },
  { title: "Length", note: "Mean tokens in a completion", field: "mean_tokens" },
  { title: "Trainer's intake", note: "Tokens taken in a second", field: "tokens_per_second" },
  { title: "Policy lag", note: "Most versions behind", field: "max_lag", least: () => latest.pool?.max_lag ?? 0 },
];

function curves() {
  const charts = CHARTS.map(chart);
  const holder = el("div.charts");
  const { status, load } = guard("the curves", async () => {
    const curve = await get("curve");
    for (const each of charts) each.show(curve);
    if (!holder.hasChildNodes()) holder.append(...charts.map((each) => each.element));
  });
  return { element: el("div.part", holder, status), load };
}

async function verdicts() {
  const counts = await get("reasons");
  const all = counts.reduce((sum, it) => sum + it.groups, 0);
  const bar = (it) =>
    el(
      "li",
      el("span", outcome(it)),
      el("span.number", count(it.groups), aside(percent(it.groups / all))),
      el("div.bar", el(`i.${words.outcome(it.outcome)[1]}`, { style: { width: `${(100 * it.groups) / all}%` } })),
    );
  return [
    head("Verdicts", "A reject is unpaid, and never slashed."),
    all ? el("ul", counts.map(bar)) : el("p.empty", "No verdicts yet."),
  ];
}

export const overview = () => [
  openCases(),
  offer(),
  panel("div.tiles", "the run's progress", progress),
  curves(),
  panel("div.tiles", "the pool's funds", funds),
  nodes({ total: () => latest.pool?.nodes_staked }),
  shares({}, { title: "Owners' shares of this run", rows: 5 }),
  epochs(),
  panel("section.card.verdicts", "the verdicts", verdicts),
  validators(),
  cases(),
];
