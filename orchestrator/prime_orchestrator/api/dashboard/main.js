// Follows the address bar, and asks the API again every few seconds.

import { beginRound } from "./api.js";
import { frame } from "./frame.js";
import { loadInTurn } from "./panel.js";
import { returnToScroll } from "./place.js";
import { panelsFor } from "./views.js";

const REFRESH_MS = 5000;

let panels = [];
let round = 0;
let timer;

async function refresh() {
  const mine = ++round;
  clearTimeout(timer);
  beginRound();
  await loadInTurn([...frame, ...panels]);
  if (mine === round && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function open() {
  panels = panelsFor(location.hash);
  document.querySelector("main").replaceChildren(...panels.map((panel) => panel.element));
  for (const tab of document.querySelectorAll("#tabs a")) {
    tab.ariaCurrent = tab.hash === (location.hash || "#/") ? "page" : null;
  }
  returnToScroll();
  refresh();
}

const find = document.querySelector("#find");
find.addEventListener("input", (event) => event.target.setCustomValidity(""));
find.addEventListener("submit", (event) => {
  event.preventDefault();
  const input = find.elements.query;
  // It takes no submission's hash: a private key looks the same, and would be sent to the operator.
  const [, hex] = /^(?:0x)?([0-9a-f]{40})$/i.exec(input.value.trim()) ?? [];
  if (!hex) {
    input.setCustomValidity("Enter a public address: 0x and 40 hex digits.");
    input.reportValidity();
    return;
  }
  input.value = "";
  location.hash = `#/address/0x${hex}`;
});

addEventListener("hashchange", open);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
open();
