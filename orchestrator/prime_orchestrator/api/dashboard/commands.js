// Commands to copy. They hold numbers and this page's own address, and no text from the operator or a peer.

import { el, fill } from "./dom.js";

/** One word to a POSIX shell. The page's address came from a link, so anyone may have written it. */
const quote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

export function deploymentUrl() {
  const url = new URL("deployment.json", location.href);
  return url.origin + url.pathname; // without a proxy's user name and password
}

export function deploymentFlags(terms) {
  return ["--deployment", deploymentUrl(), ...(terms?.needs_rpc_url ? ["--rpc-url", "YOUR_RPC_URL"] : [])];
}

export const ownerFlags = (terms) => ["--wallet", "wallet.json", ...deploymentFlags(terms)];

async function copy({ currentTarget: button }) {
  const code = button.previousSibling;
  getSelection().selectAllChildren(code);
  // A page on plain HTTP has no `navigator.clipboard`.
  const copied = await (navigator.clipboard?.writeText(code.textContent) ?? Promise.reject()).then(
    () => true,
    () => document.execCommand("copy"),
  );
  fill(button, copied ? "Copied" : "Selected");
}

export function command(...words) {
  const show = (word) => el(word.length > 20 ? "span.long" : "span", word); // no line breaks at a flag's hyphens
  const parts = words.flat().map((word, index) => [index > 0 && " ", show(quote(String(word)))]);
  return el("div.command", el("code", parts), el("button", { click: copy }, "Copy"));
}
