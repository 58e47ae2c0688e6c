// Which page a link names. Each view gives the page's panels.

import { missing } from "./parts.js";
import { address } from "./views/address.js";
import { join } from "./views/join.js";
import { overview } from "./views/overview.js";
import { epoch, payment, submission } from "./views/pay.js";
import { allRuns, run } from "./views/runs.js";

const ROUTES = [
  [/^(?:#\/?)?$/, overview],
  [/^#\/join$/, join],
  [/^#\/runs$/, allRuns],
  [/^#\/run\/(\d{1,9})$/, run],
  [/^#\/address\/(0x[0-9a-f]{40})$/i, address],
  [/^#\/epoch\/(\d{1,9})$/, epoch],
  [/^#\/payment\/(0x[0-9a-f]{40})\/([1-9]\d{0,8})$/i, payment],
  [/^#\/submission\/(0x[0-9a-f]{64})$/i, submission],
];

export function panelsFor(fragment) {
  const [pattern, view] = ROUTES.find(([each]) => each.test(fragment)) ?? [];
  if (!view) return missing("No such page")("This link is cut short, or names no page.");
  return view(...pattern.exec(fragment).slice(1));
}
