// Numbers, amounts, times and addresses as the page shows them.

import { latest } from "./api.js";
import { el } from "./dom.js";

export const NONE = "–";
const UNIT = 10n ** 18n;
const WHOLE = new Intl.NumberFormat("en");
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const CLOCK = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

export const count = (value) => (value == null ? NONE : WHOLE.format(value));
export const rough = (value) => (value == null ? NONE : SHORT.format(value));
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const time = (seconds) => CLOCK.format(seconds * 1000);

/** Rounded down, so that only a clean record shows 100%. */
export function percent(share) {
  if (share == null) return NONE;
  return share > 0 && share < 0.001 ? "<0.1%" : `${Math.floor(share * 1000 + 1e-9) / 10}%`;
}

export function exact(units) {
  const part = (BigInt(units) % UNIT).toString().padStart(18, "0").replace(/0+$/, "");
  return count(BigInt(units) / UNIT) + (part && `.${part}`);
}

/** Rounded down to three decimals, or to three digits if it is smaller. The tooltip is exact. */
export function amount(units) {
  const full = exact(units);
  const shown = full.match(/^0\.0*\d{1,3}|^[\d,]+(\.\d{1,3})?/)[0];
  return el("span", { title: `${full} SWARM` }, shown);
}

export const money = (units) => [amount(units), el("small", " SWARM")];
export const pill = (text, tone = "plain") => el(`span.pill.${tone}`, text);
export const shorten = (hex) => `${hex.slice(0, 6)}…${hex.slice(-4)}`;

export const addressLink = (address) =>
  el("a.mono", { href: `#/address/${address}`, title: address }, shorten(address));
export const submissionLink = (hash) => el("a.mono", { href: `#/submission/${hash}`, title: hash }, shorten(hash));

/** `kind` is "address" or "tx". A dev chain has no explorer, so there it is only text. */
export function onChain(kind, hex, text = shorten(hex)) {
  const { explorer_url: explorer } = latest.pool;
  if (!explorer) return el("span.mono", { title: hex }, text);
  return el("a.mono.out", { href: `${explorer}/${kind}/${hex}`, title: hex, target: "_blank", rel: "noopener" }, text);
}

/** A stranger's text, which may not reorder or overlap what is around it. */
export const foreign = (text) => el("bdi.foreign", { title: text }, text);

const OUTCOMES = { accept: ["Accepted", "good"], reject: ["Rejected", "warn"], fraud: ["Fraud", "bad"] };
export const outcomeLook = (outcome) => OUTCOMES[outcome] ?? ["Being checked", "plain"];
export const outcome = (item) => [pill(...outcomeLook(item.outcome)), item.reason && el("span.aside", item.reason)];
