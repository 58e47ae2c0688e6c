// The pieces that pages are made of.

import { el } from "./dom.js";
import { still } from "./panel.js";

export const tile = (label, value, note) => el("div.tile", el("h2", label), el("b", [value]), el("p.note", [note]));
export const head = (title, note) => el("div.head", el("div", el("h2", title), note && el("p.note", [note])));
export const link = (href, text) => el("a", { href }, text);
export const action = (href, text) => el("a.button.primary", { href }, text);

/** A pair with no value is left out. */
export const facts = (pairs) =>
  el(
    "dl",
    Object.entries(pairs).map(([term, it]) => (it ? [el("dt", term), el("dd", [it])] : null)),
  );

export const heading = (title, ...more) => still(el("div.title", el("h1", title), more));

/** The panels of a page about something that is not there. */
export const missing = (title) => (detail) => [
  still(el("div.card.missing", el("h1", title), el("p", detail), link("#/", "Back to the pool"))),
];
