// Cases: their list, and a banner for each that is still open.

import { get, latest } from "../api.js";
import { ownerFlags, command } from "../commands.js";
import { el } from "../dom.js";
import { NONE, addressLink, amount, aside, period, pill, submissionLink, swarm, time } from "../format.js";
import { panel } from "../panel.js";
import { link } from "../parts.js";
import { number, table, wide } from "../table.js";
import * as words from "../words.js";

const DEADLINES = { open: "Appeal by", appealed: "Ruling by" };

const withBond = (it) => BigInt(it.penalty) + BigInt(it.appeal_bond);
const deadline = (it) => `${DEADLINES[it.status]} ${time(it.deadline)}`;
const atRisk = (it) => ({ open: it.penalty, appealed: withBond(it) })[it.status];

/** Only the chain's clock counts, so the way to appeal is shown for as long as the case is open. */
function timeLeft(it) {
  const seconds = it.deadline - (latest.health?.time ?? Date.now() / 1000);
  return seconds > 0 ? `${period(seconds)} left` : "past, by the orchestrator's clock";
}

export const cases = (options) =>
  table({
    title: "Cases",
    note: "Accusations of fraud on chain. An open case freezes the node's stake. Amounts are SWARM.",
    route: "cases",
    rows: 5,
    empty: "No cases.",
    columns: [
      { title: "Case", cell: (it) => `Case ${it.id}` },
      { title: "State", cell: (it) => pill(...words.caseState(it.status)) },
      wide("Deadline", (it) => (it.status in DEADLINES ? deadline(it) : NONE)),
      number("At risk", (it) => (atRisk(it) === undefined ? NONE : amount(atRisk(it)))),
      number("Burned", (it) => amount(it.burned)),
      { title: "Node", cell: (it) => addressLink(it.node) },
      { title: "Evidence", cell: (it) => submissionLink(it.submission) },
      wide("Opened", (it) => time(it.opened_at)),
    ],
    ...options,
  });

function whatNext(it) {
  if (it.status === "appealed") {
    return el(
      "p",
      `If the arbiter upholds the case, ${swarm(withBond(it))} is burned. With no ruling by then, the case is dismissed.`,
    );
  }
  return [
    el(
      "p",
      `With no appeal, ${swarm(it.penalty)} is burned. A lost appeal burns ${swarm(withBond(it))}, and a won one nothing.`,
    ),
    el(
      "p",
      "A running worker appeals by itself, unless told not to. To appeal from any machine with the owner's wallet:",
    ),
    command("prime-worker", "appeal", "--case", it.id, ownerFlags(latest.terms)),
  ];
}

const title = (it) => [`Case ${it.id} is ${it.status} against node `, addressLink(it.node), ". "];

const forOwner = (it) =>
  el(
    "div.notice.case.bad",
    el("h2", title(it)),
    el("p.deadline", el("b", deadline(it)), aside(timeLeft(it))),
    el("p", "Validators found fraud in ", submissionLink(it.submission), ", so the node's stake is frozen."),
    whatNext(it),
  );

const forAnyone = (it) =>
  el(
    "p.notice.case.warn",
    title(it),
    el("span.deadline", `${deadline(it)}. `),
    link(`#/address/${it.node}`, it.status === "open" ? "How to appeal" : "What happens next"),
  );

/** With `query`, they are an owner's or a node's own, and say how to appeal. */
export const openCases = (query) =>
  panel("div.banners", "the open cases", async () => {
    const most = query ? 3 : 1;
    const open = await get("cases", { ...query, closed: false, limit: most + 1 });
    return [
      open.slice(0, most).map(query ? forOwner : forAnyone),
      open.length > most && el("p.notice.warn", "More cases are open. The list at the end of this page has them all."),
    ];
  });
