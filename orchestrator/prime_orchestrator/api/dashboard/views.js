// One function for each page. Each gives its panels: `{element, load}`, which are loaded in order, again and again.

import { Refusal, get, latest } from "./api.js";
import { chart } from "./chart.js";
import { el, fill } from "./dom.js";
import * as show from "./format.js";
import * as lists from "./lists.js";

const { NONE, addressLink, count, money, onChain, percent, plural, rough, time } = show;

function panel(name, render) {
  const element = el(name);
  return { element, load: async () => fill(element, await render()) };
}

const tile = (label, value, note) => el("div.tile", el("h2", label), el("b", [value]), el("p.note", [note]));
const facts = (pairs) =>
  el(
    "dl.card",
    Object.entries(pairs).map(([term, it]) => [el("dt", term), el("dd", [it])]),
  );

function heading(title, ...more) {
  const element = el("div.title", el("a", { href: "#/" }, "← The pool"), el("h1", title), more);
  return { element, load() {} };
}

function totals() {
  const { health, status, pool } = latest;
  const { before, after, policy_version: version } = status;
  const accuracy = before
    ? [before, after]
        .filter(Boolean)
        .map((it) => it.accuracy.toFixed(2))
        .join(" → ")
    : NONE;
  const left = BigInt(pool.funded) - BigInt(pool.earned) - BigInt(pool.validators_earned);
  return [
    tile("Policy version", count(version), [
      `of ${plural(status.steps, "step")}`,
      health.last_step_at && `. Last step ${time(health.last_step_at)}`,
    ]),
    tile(
      before?.reward_parts ? "Held-out reward" : "Held-out accuracy",
      accuracy,
      before ? `${plural(before.problems, "problem")}${after ? "" : ", at the start"}` : "not measured yet",
    ),
    tile("Nodes online", count(health.nodes_online), `of ${count(pool.nodes_seen)} seen`),
    tile(
      "Validators online",
      count(health.validators_online),
      `of ${count(pool.validators)}, with ${count(status.queue)} to check`,
    ),
    tile("Verified tokens/s", rough(health.verified_tokens_per_second), "over the last minute"),
    tile("Earned by owners", money(pool.earned), [show.amount(pool.settled), " settled"]),
    tile("Escrow left", money(left > 0n ? left : 0n), ["of ", show.amount(pool.funded), " funded"]),
  ];
}

function curves() {
  const charts = [
    {
      title: "Reward",
      note: "Mean task reward, before filtering",
      field: "task_reward",
      least: () => 1,
      show: (it) => it.toFixed(2),
    },
    { title: "Length", note: "Mean tokens in a completion", field: "mean_tokens" },
    { title: "Trainer's intake", note: "Tokens taken in a second", field: "tokens_per_second" },
    {
      title: "Policy lag",
      note: `Versions behind, at most ${latest.pool.max_lag}`,
      field: "max_lag",
      least: () => latest.pool.max_lag,
    },
  ].map(chart);
  async function load() {
    const curve = await get("curve");
    for (const each of charts) each.show(curve);
  }
  return {
    element: el(
      "div.charts",
      charts.map((each) => each.element),
    ),
    load,
  };
}

async function verdicts() {
  const counts = await get("reasons");
  const all = counts.reduce((sum, it) => sum + it.groups, 0);
  const bar = (it) =>
    el(
      "li",
      el("span", show.outcome(it)),
      el("span.number", count(it.groups), el("span.aside", percent(it.groups / all))),
      el("div.bar", el(`i.${show.outcomeLook(it.outcome)[1]}`, { style: { width: `${(100 * it.groups) / all}%` } })),
    );
  return [
    el("div.head", el("div", el("h2", "Verdicts"), el("p.note", "A reject is unpaid, and never slashed."))),
    all ? el("ul", counts.map(bar)) : el("p.empty", "No verdicts yet."),
  ];
}

const overview = () => [
  panel("div.tiles", totals),
  curves(),
  lists.nodes({ total: () => latest.pool.nodes_seen }),
  panel("section.card.verdicts", verdicts),
  lists.epochs(),
  lists.cases(),
];

async function address(text) {
  const found = await get(`addresses/${text}`);
  const isOwner = found.role === "owner";
  const query = { [found.role]: found.address };
  async function account() {
    const it = await get(`addresses/${text}`);
    const decided = it.accepted + it.rejected + it.fraud;
    const unseen = it.nodes_staked - it.nodes_seen;
    return [
      tile("Earned", money(it.earned), `for ${plural(it.accepted, "accepted group")}`),
      isOwner
        ? tile("Settled", money(it.settled), "on chain, claimed or not")
        : tile("Paid to", addressLink(it.owner), "this node's owner"),
      isOwner && tile("Not yet settled", money(BigInt(it.earned) - BigInt(it.settled)), "waits for an epoch"),
      tile("Stake", money(it.stake), [
        plural(it.nodes_staked, "node"),
        unseen > 0 && `, ${count(unseen)} never connected`,
      ]),
      tile(
        "Accepted",
        percent(decided ? it.accepted / decided : null),
        `${count(it.rejected)} rejected, ${count(it.fraud)} fraud`,
      ),
    ];
  }
  return [
    heading(isOwner ? "Owner" : "Node", onChain("address", found.address, found.address)),
    panel("div.tiles", account),
    lists.nodes({ query, empty: "Staked, but never connected. On the machine, run: prime-worker check" }),
    isOwner && lists.payments({ owner: found.address }),
    lists.submissions({ query }),
    lists.cases({ query }),
  ].filter(Boolean);
}

const epoch = (index) => [heading(`Epoch ${index}`), lists.payments({ epoch: index })];

function payment(owner, index) {
  const query = { owner, epoch: index };
  let groups = 0;
  async function sum() {
    const [it] = await get("payments", query);
    if (!it) throw new Refusal(404, `Epoch ${index} has no payment to that owner.`);
    groups = it.groups;
    const price = show.exact(latest.pool.price_per_token);
    return facts({
      Amount: [el("b", `${show.exact(it.amount)} SWARM`), el("span.aside", `= ${count(it.tokens)} tokens × ${price}`)],
      To: el("a.mono", { href: `#/address/${it.owner}` }, it.owner),
      Epoch: [
        el("a", { href: `#/epoch/${index}` }, `Epoch ${index}`),
        el("span.aside", `closed ${time(it.closed_at)}`),
      ],
      "On chain": lists.settlement(it),
    });
  }
  const note = "Their pay adds up to the amount.";
  return [heading("Payment"), panel("div", sum), lists.submissions({ query, note, rows: 20, total: () => groups })];
}

const USES = { trained: "Trained on in", "no-signal": "Left out, as its rewards were equal, of", stale: "Too old for" };

function submission(hash) {
  async function story() {
    const it = await get(`submissions/${hash}`);
    const vote = (each) =>
      el("p", onChain("address", each.validator), " ", show.outcome(each), el("span.aside", time(each.cast_at)));
    return [
      el("p.mono", it.hash),
      facts({
        Verdict: [show.outcome(it), it.detail ? el("p", show.foreign(it.detail)) : null],
        Validators: it.verdicts.length ? it.verdicts.map(vote) : NONE,
        Pay: [it.outcome ? `${show.exact(it.pay)} SWARM` : NONE, el("span.aside", plural(it.tokens, "token"))],
        "Paid in": lists.paidIn(it),
        Node: addressLink(it.node),
        Owner: addressLink(it.owner),
        Received: time(it.received_at),
        "Policy version": count(it.policy_version),
        Training: it.use ? `${USES[it.use] ?? it.use} step ${count(it.step)}` : NONE,
      }),
    ];
  }
  return [heading("Submission"), panel("div.story", story)];
}

export const missing = (detail) => [heading("Not found", el("p", detail))];

const ROUTES = [
  [/^(?:#\/?)?$/, overview],
  [/^#\/address\/(0x[0-9a-f]{40})$/i, address],
  [/^#\/epoch\/([1-9]\d{0,8})$/, epoch],
  [/^#\/payment\/(0x[0-9a-f]{40})\/([1-9]\d{0,8})$/i, payment],
  [/^#\/submission\/(0x[0-9a-f]{64})$/i, submission],
];

export async function panelsFor(fragment) {
  const [pattern, view] = ROUTES.find(([each]) => each.test(fragment)) ?? [];
  if (!view) throw new Refusal(404, "This link is cut short, or names no page.");
  return view(...pattern.exec(fragment).slice(1));
}
