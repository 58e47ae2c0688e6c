// Numbers, amounts, times and addresses as the page shows them.

import { latest } from "./api.js";
import { el } from "./dom.js";
import * as words from "./words.js";

export const NONE = "–";
const UNIT = 10n ** 18n;
const WHOLE = new Intl.NumberFormat("en");
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const CLOCK = new Intl.DateTimeFormat(undefined, {
  year: "numeric",
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
  timeZoneName: "short",
});
const PERIODS = Object.entries({ day: 86_400, hour: 3600, minute: 60 });

export const count = (value) => (value == null ? NONE : WHOLE.format(value));
export const rough = (value) => (value == null ? NONE : SHORT.format(value));
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const time = (seconds) => CLOCK.format(seconds * 1000);
export const gib = (mib) => `${count(Math.round(mib / 102.4) / 10)} GiB`;

/** Rounded down to a tenth of its unit, so that it never promises more time than there is. */
export function period(seconds) {
  const [unit, size] = PERIODS.find(([, each]) => seconds >= 2 * each || seconds === each) ?? ["second", 1];
  return plural(Math.floor((10 * seconds) / size) / 10, unit);
}

export const every = (seconds) => `every ${period(seconds).replace(/^1 /, "")}`;

/** Rounded down, so that only a clean record shows 100%. */
export function percent(share) {
  if (share == null) return NONE;
  return share > 0 && share < 0.001 ? "<0.1%" : `${Math.floor(share * 1000 + 1e-9) / 10}%`;
}

export function exact(units) {
  const part = (BigInt(units) % UNIT).toString().padStart(18, "0").replace(/0+$/, "");
  return count(BigInt(units) / UNIT) + (part && `.${part}`);
}

export const swarm = (units) => `${exact(units)} SWARM`;
export const perMillion = (price) => BigInt(price) * 1_000_000n;

/** `first` less `second`, and never below zero. */
export const less = (first, second) => (BigInt(first) > BigInt(second) ? BigInt(first) - BigInt(second) : 0n);

/** Rounded down to three decimals, or to three digits if it is smaller. The tooltip is exact. */
export function amount(units) {
  const shown = exact(units).match(/^0\.0*\d{1,3}|^[\d,]+(\.\d{1,3})?/)[0];
  return el("span", { title: swarm(units) }, shown);
}

export const money = (units) => [amount(units), el("small", " SWARM")];
export const pill = (text, tone = "plain") => el(`span.pill.${tone}`, text);
export const aside = (...children) => el("span.aside", children);
export const shorten = (hex) => `${hex.slice(0, 6)}…${hex.slice(-4)}`;

export const addressLink = (address) =>
  el("a.mono.short", { href: `#/address/${address}`, title: address }, shorten(address));
export const submissionLink = (hash) =>
  el("a.mono.short", { href: `#/submission/${hash}`, title: hash }, shorten(hash));

/** `kind` is "address" or "tx". A dev chain has no explorer, so there it is only text. */
export function onChain(kind, hex, text = shorten(hex)) {
  const explorer = latest.terms?.explorer_url;
  if (!explorer) return el("span.mono", { title: hex }, text);
  return el("a.mono.out", { href: `${explorer}/${kind}/${hex}`, title: hex, target: "_blank", rel: "noopener" }, text);
}

/** A stranger's text, which may not reorder or overlap what is around it. */
export const foreign = (text) => el("bdi.foreign", { title: text }, text);

export const outcome = (it) => [
  pill(...words.outcome(it.outcome)),
  it.reason && el("span.aside.reason", { title: it.reason }, words.reason(it.reason)),
];
