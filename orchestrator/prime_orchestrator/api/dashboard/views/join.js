// What a newcomer would earn, need and risk, and the commands that join the pool.

import { shared } from "../api.js";
import { ownerFlags, command, deploymentUrl } from "../commands.js";
import { el } from "../dom.js";
import {
  count,
  every,
  foreign,
  gib,
  money,
  onChain,
  perMillion,
  percent,
  period,
  plural,
  rough,
  swarm,
} from "../format.js";
import { panel } from "../panel.js";
import { charter } from "./runs.js";
import { action, facts, head, heading, tile } from "../parts.js";
import * as words from "../words.js";

function warning(terms) {
  const cause = words.obstacle(terms);
  const lock = `A stake stays locked for ${period(terms.unbonding_seconds)} after leaving.`;
  return cause && el("p.notice.warn", `A new node would earn nothing in this pool now. ${cause} ${lock}`);
}

const anyOf = (codes, word) => foreign(codes.map(word).join(" or "));
const needsGpu = (terms) => terms.requirements.gpu_count > 0 || !terms.device_classes.includes("cpu");
const devices = (terms) => terms.device_classes.filter((it) => it !== "cpu" || !needsGpu(terms));

/** The greater of the estimate and the pool's own least. Null if it has neither. */
function memory({ memory_bytes: estimates, requirements: least }, device) {
  const asked = device === "cpu" ? least.memory_mib : Math.max(least.gpu_count, 1) * least.gpu_memory_mib;
  const mib = Math.max((estimates[device] ?? 0) / 2 ** 20, asked);
  return mib ? `${gib(mib)} of ${device === "cpu" ? "RAM" : "GPU memory"}` : null;
}

const headlines = (terms) => [
  tile("Pay", money(perMillion(terms.price_per_token)), "for a million accepted tokens"),
  tile(
    "Stake",
    money(terms.min_stake),
    terms.slash_bps ? `fraud burns ${percent(terms.slash_bps / 10_000)} of it` : "never slashed",
  ),
  tile("Hardware", needsGpu(terms) ? "NVIDIA GPU" : "A CPU will do", memory(terms, needsGpu(terms) ? "cuda" : "cpu")),
];

/** The pool's offer in brief, with the way in. */
export const offer = () =>
  panel("section.card.offer", "the pool's terms", async () => {
    const terms = await shared("terms");
    const cause = words.obstacle(terms);
    return [
      el(
        "div.pitch",
        el("h2", `Pool ${terms.pool_id} trains `, foreign(terms.model)),
        el(
          "p",
          cause
            ? `A new node would earn nothing now. ${cause}`
            : "Stake, generate text for it, and be paid for each token.",
        ),
        action("#/join", cause ? "See the terms" : "Join this pool"),
      ),
      el("div.tiles", headlines(terms)),
    ];
  });

const pay = (terms) => ({
  Price: `${swarm(terms.price_per_token)} for each accepted token`,
  Settled: `On chain, about ${every(terms.epoch_seconds)}, to the owner's address`,
  "Not paid": "Work that is late, or that a validator rejects",
  Model: [foreign(terms.model), `, ${rough(terms.parameters)} parameters`],
  "One lease": `${plural(terms.group_size, "completion")} of up to ${plural(terms.max_tokens, "token")}, within ${period(terms.lease_seconds)}`,
});

function hardware(terms) {
  const it = terms.requirements;
  const least = [
    it.gpu_count && plural(it.gpu_count, "GPU"),
    it.gpu_memory_mib && `${gib(it.gpu_memory_mib)} on each GPU`,
    it.cpu_cores && plural(it.cpu_cores, "CPU core"),
    it.memory_mib && `${gib(it.memory_mib)} of RAM`,
    it.disk_gib && `${count(it.disk_gib)} GiB of disk`,
  ];
  const memories = devices(terms).map((device) => memory(terms, device));
  return {
    Device: anyOf(devices(terms), words.device),
    Memory: memories.some(Boolean) && `About ${memories.filter(Boolean).join(", or ")}`,
    "At least": least.filter(Boolean).join(", "),
    Engine: anyOf(terms.engines, words.engine),
    System: "Linux, and disk for a few copies of the model. No open port.",
  };
}

function risks(terms) {
  const stake = `${swarm(terms.min_stake)} for each node, back ${period(terms.unbonding_seconds)} after it leaves`;
  if (!terms.slash_bps) return { Stake: stake, Fraud: "It is unpaid. This pool burns no stake." };
  const isOperator = [terms.operator, terms.orchestrator].includes(terms.arbiter);
  return {
    Stake: stake,
    Fraud: `${swarm(terms.penalty)} is burned if ${plural(terms.quorum, "validator")} prove${terms.quorum === 1 ? "s" : ""} it`,
    Appeal: `Within ${period(terms.appeal_seconds)}. A lost one burns ${swarm(terms.appeal_bond)} more.`,
    Arbiter: [
      onChain("address", terms.arbiter),
      ` rules within ${period(terms.ruling_seconds)}. `,
      isOperator && el("b.danger", "It is the operator, who could slash an honest node."),
    ],
  };
}

function steps(terms) {
  const [flags, pool] = [ownerFlags(terms), ["--pool", terms.pool_id]];
  const step = (title, text, ...more) => el("li", el("h3", title), el("p.note", text), more);
  const rpc = terms.needs_rpc_url ? ` Replace YOUR_RPC_URL with a node of chain ${terms.chain_id} that you trust.` : "";
  return el(
    "section.card.steps",
    head("Four commands", `Run them on the machine that will work, with prime-swarm installed.${rpc}`),
    el(
      "ol",
      step(
        "Make a wallet",
        `Or use one that you have. Send it a little ETH for gas (${words.chain(terms.chain_id)}).`,
        command("prime-worker", "wallet", "new", "--wallet", "wallet.json"),
      ),
      step(
        "Get SWARM to stake",
        `The faucet gives ${swarm(terms.faucet_amount)}.`,
        command("prime-contracts", "faucet", flags),
      ),
      step(
        "Check the machine",
        "It tests memory, speed and the pool, and stakes nothing.",
        command("prime-worker", "check", pool, flags),
      ),
      step(
        "Stake and start",
        "It shows the terms from the chain, and asks before it stakes.",
        command("prime-worker", "start", pool, flags),
      ),
    ),
    el(
      "div.pager",
      el("span.note", "The commands fetch this file, which names the contracts."),
      el("a.button", { href: deploymentUrl(), download: "deployment.json" }, "Download deployment.json"),
    ),
  );
}

export const join = () => [
  heading("Join this pool"),
  panel("div.join", "the pool's terms", async () => {
    const terms = await shared("terms");
    const card = (title, pairs) => el("section.card.terms", head(title), facts(pairs));
    return [
      warning(terms),
      el("div.tiles", headlines(terms)),
      el(
        "div.stack",
        card("What you earn", pay(terms)),
        card("What you need", hardware(terms)),
        card("What you risk", risks(terms)),
      ),
      steps(terms),
      charter(terms),
    ];
  }),
];
