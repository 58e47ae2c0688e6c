// The lists of nodes and validators.

import { latest } from "../api.js";
import { el } from "../dom.js";
import {
  NONE,
  addressLink,
  amount,
  aside,
  count,
  foreign,
  gib,
  percent,
  pill,
  plural,
  rough,
  time,
} from "../format.js";
import { number, table, wide } from "../table.js";
import * as words from "../words.js";

const isPaused = (node) => node.paused_until > (latest.health?.time ?? Date.now() / 1000);

function nodeState(node) {
  if (node.open_case) return pill("Accused", "bad");
  if (node.status !== "active") return pill(...words.stakeState(node.status));
  if (node.banned) return [pill("Banned", "bad"), node.ban_reason ? el("p.note", foreign(node.ban_reason)) : null];
  if (node.first_seen === null) return pill("Never connected", "warn");
  if (isPaused(node))
    return [pill("Paused", "warn"), el("p.note", `${node.paused_for} Until ${time(node.paused_until)}.`)];
  return node.present ? pill("Online", "good") : pill("Offline");
}

function hardware({ self_reported_hardware: it }) {
  if (!it) return NONE;
  if (!it.gpu_count) return ["CPU", aside(`${plural(it.cpu_cores, "core")}, ${gib(it.memory_mib)}`)];
  const memory = `${gib(it.gpu_memory_mib)}${it.gpu_count > 1 ? " each" : ""}`;
  return [`${count(it.gpu_count)} × `, foreign(it.gpu_model || "GPU"), aside(memory)];
}

function acceptance(node) {
  const counts = `${count(node.accepted)} accepted, ${count(node.rejected)} rejected, ${count(node.fraud)} fraud`;
  const title = node.last_reason ? `${counts}. The last refusal: ${words.reason(node.last_reason)}` : counts;
  return el("span", { title }, percent(node.acceptance));
}

/** Those of one owner, with `query`, need no column for it. */
export const nodes = ({ query, ...options }) =>
  table({
    title: "Nodes",
    note: "The pool measures uptime, leases returned and speed. Amounts are SWARM.",
    route: "nodes",
    query: { ...query, unconnected: true },
    sort: query?.node ? undefined : "-earned",
    empty: "No node has staked yet.",
    columns: [
      { title: "Node", cell: (node) => addressLink(node.address), sort: "first_seen", hint: "Sorts by age" },
      { title: "State", cell: nodeState },
      number("Uptime", (node) => percent(node.first_seen === null ? null : node.uptime), {
        sort: "uptime",
        hint: "Since it first connected",
      }),
      number("Returned", (node) => percent(node.leases_returned), {
        sort: "leases_returned",
        hint: "The share of its leases that it returned in time",
      }),
      number("Tokens/s", (node) => rough(node.tokens_per_second || null), {
        sort: "tokens_per_second",
        hint: "Of one group, from lease to submission",
      }),
      number("Accepted", acceptance, { sort: "acceptance", hint: "Of its decided submissions" }),
      number("Earned", (node) => amount(node.earned), { sort: "earned" }),
      number("Stake", (node) => amount(node.stake)),
      wide("Hardware (self-reported)", hardware),
      !query && { title: "Owner", cell: (node) => addressLink(node.owner) },
    ].filter(Boolean),
    ...options,
  });

export function validatorState(it) {
  if (it.ban_reason !== null) return pill("Banned", "bad");
  if (it.barred) return pill("Barred", "bad");
  if (!it.can_vote) return pill(it.unbonding ? "Leaving" : it.admitted ? "Not bonded" : "Removed");
  return it.present ? pill("Online", "good") : pill("Offline");
}

export const validators = () =>
  table({
    title: "Validators",
    note: "They replay the work. A false accusation costs them part of their bond. Amounts are SWARM.",
    route: "validators",
    rows: 5,
    empty: "The pool has admitted no validator, so no work can be accepted.",
    columns: [
      { title: "Validator", cell: (it) => addressLink(it.address) },
      { title: "State", cell: validatorState },
      number("Bond", (it) => amount(it.bond)),
      number("Earned", (it) => amount(it.earned)),
      number("Open cases", (it) => count(it.open_cases)),
    ],
  });
