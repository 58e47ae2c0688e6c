// The page of an owner, a node or a validator, and of an address that is none of them.

import { get, latest } from "../api.js";
import { el } from "../dom.js";
import { addressLink, count, foreign, less, money, onChain, percent, plural, swarm } from "../format.js";
import { cases, openCases } from "../lists/cases.js";
import { nodes, validatorState } from "../lists/members.js";
import { payments, submissions } from "../lists/pay.js";
import { shares } from "../lists/runs.js";
import { panel, subject } from "../panel.js";
import { tile } from "../parts.js";
import { offer } from "./join.js";

const ROLES = { owner: "Owner", node: "Node", validator: "Validator" };

function notices(it) {
  const unseen = it.nodes_staked - it.nodes_seen;
  const whom = it.role === "node" ? "this node or its owner" : `this ${it.role}`;
  const reason = it.ban_reason ? ["The reason: ", foreign(it.ban_reason)] : "No reason was given.";
  return [
    it.ban_reason !== null &&
      el(
        "div.notice.ban.bad",
        el("h2", `The operator has banned ${whom}.`),
        el("p", reason),
        el("p", "It gets no new work. Its stake and its pay are untouched."),
      ),
    it.validator?.barred &&
      el(
        "p.notice.bad",
        `Other validators contradicted this one, so it is barred. It lost ${swarm(it.validator.forfeited)} of held pay.`,
      ),
    unseen > 0 &&
      el(
        "p.notice.warn",
        `${it.role === "node" ? "This node" : plural(unseen, "node")} staked, but never connected. To learn why, run `,
        el("code", "prime-worker check"),
        " on the machine.",
      ),
  ];
}

function account(it) {
  const decided = it.accepted + it.rejected + it.fraud;
  const earned = BigInt(it.earned) + BigInt(it.validator?.earned ?? 0);
  const pay = [
    tile("Settled", money(it.leaf), "on chain, claimed or not"),
    tile("Not yet settled", money(less(earned, it.leaf)), "waits for an epoch"),
  ];
  if (it.role === "validator") return pay;
  return [
    tile("Earned", money(it.earned), `for ${plural(it.accepted, "accepted group")}`),
    it.role === "owner" ? pay : tile("Paid to", addressLink(it.owner), "this node's owner"),
    tile("Stake", money(it.stake), plural(it.nodes_staked, "node")),
    tile("Leases returned", percent(it.leases_returned), "by their deadline"),
    tile(
      "Accepted",
      percent(decided ? it.accepted / decided : null),
      `${count(it.rejected)} rejected, ${count(it.fraud)} fraud`,
    ),
  ];
}

const asValidator = (it) => [
  tile("As a validator", validatorState(it), `an accuser in ${plural(it.open_cases, "open case")}`),
  tile("Bond", money(it.bond), "cut for a false accusation"),
  tile("Earned by replays", money(it.earned), `for ${plural(it.replayed_tokens, "token")}`),
];

const title = (name, hex) => panel("div.title", "the address", () => [el("h1", name), onChain("address", hex, hex)]);

function panels(newest) {
  const { role, address: hex } = newest();
  const works = role !== "validator";
  const query = { [works ? role : "accuser"]: hex };
  return [
    title(ROLES[role], hex),
    works && openCases(query),
    panel("div.banners", "its standing", () => notices(newest())),
    panel("div.tiles", "its bond", () => newest().validator && asValidator(newest().validator)),
    panel("div.tiles", "its account", () => account(newest())),
    works && nodes({ query, total: () => newest().nodes_staked }),
    role === "owner" && shares({ owner: hex }, { title: "Its share of each run", rows: 5 }),
    role === "owner" && payments({ owner: hex }),
    works && submissions({ query }),
    cases({ query, ...(!works && { title: "Cases that it backs" }) }),
  ];
}

/** An address in the pool's terms has no stake, and is no stranger either. */
function stranger(hex) {
  const { operator, orchestrator, arbiter, contracts = {} } = latest.terms ?? {};
  const named = Object.entries(contracts).map(([name, address]) => [`the ${name} contract`, address]);
  const parts = [
    ["the pool's operator", operator],
    ["its orchestrator", orchestrator],
    ["the arbiter of appeals", arbiter],
    ...named,
  ];
  const names = parts.filter(([, address]) => address?.toLowerCase() === hex.toLowerCase()).map(([name]) => name);
  if (names.length) return `This address is ${names.join(" and ")}.`;
  return "It is no owner, node or validator here. A new stake shows within seconds, and a stake in another pool shows on that pool's page.";
}

export const address = (hex) => [
  subject({
    what: "the address",
    find: () => get(`addresses/${hex}`),
    panels,
    missing: () => [title("No stake in this pool", hex), panel("p", "the address", () => stranger(hex)), offer()],
  }),
];
