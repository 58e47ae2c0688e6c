// A page is panels: `{element, load}`. Each is loaded again and again, and is slow or fails by itself.

import { Failure } from "./api.js";
import { el, fill } from "./dom.js";
import { time } from "./format.js";

const TURN_MS = 400;
const SLOW_MS = 3000;

/** Gives a `load` that never throws, and a `status` line that says why `draw` has not drawn `what`. */
export function guard(what, draw) {
  const status = el("p.status.loading", `Loading ${what}…`);
  let busy = null;
  let drawnAt = null;

  function say(kind, text) {
    status.className = `status ${kind}${drawnAt ? " stale" : ""}`;
    status.hidden = false;
    fill(status, text, drawnAt && ` These figures are from ${time(drawnAt)}.`);
  }

  async function attempt() {
    const slow = status.matches(".failed") || setTimeout(say, SLOW_MS, "slow", `Still waiting for ${what}.`);
    try {
      await draw();
      [drawnAt, status.className, status.hidden] = [Date.now() / 1000, "status", true];
    } catch (error) {
      if (!(error instanceof Failure)) console.error(error);
      const cause = error instanceof Failure ? error.message : "The answer was not understood: reload the page.";
      say("failed", `Could not load ${what}. ${cause} This page keeps trying.`);
    } finally {
      clearTimeout(slow);
    }
  }

  return { status, load: () => (busy ??= attempt().finally(() => (busy = null))) };
}

/** `render` gives the children of an element called `name`. */
export function panel(name, what, render) {
  const content = el(name);
  const { status, load } = guard(what, async () => fill(content, await render()));
  return { element: el("div.part", content, status), load };
}

export const still = (element) => ({ element, load() {} });

const atMost = (ms, promise) => Promise.race([promise, new Promise((resolve) => setTimeout(resolve, ms))]);

/** One at a time, since the API makes one report at a time. But none waits long for a slow one. */
export async function loadInTurn(panels) {
  for (const each of panels) if (each.element.isConnected) await atMost(TURN_MS, each.load());
}

/** The page of one thing. `panels` gets a function that gives its newest form, and `missing` why there is none. */
export function subject({ what, find, panels, missing }) {
  const holder = el("div.parts");
  let [found, shown, shownFor] = [null, [], null];

  function mount(reason, make) {
    if (reason === shownFor) return;
    [shown, shownFor] = [make().filter(Boolean), reason];
    holder.replaceChildren(...shown.map((each) => each.element));
  }

  const finder = guard(what, async () => {
    try {
      found = await find();
      mount("", () => panels(() => found));
    } catch (error) {
      if (error.status !== 404) throw error;
      mount(error.message, () => missing(error.message)); // each round asks again: it may appear within seconds
    }
  });

  async function load() {
    await (shown.length ? atMost(TURN_MS, finder.load()) : finder.load());
    await loadInTurn(shown);
  }

  return { element: el("div.parts", finder.status, holder), load };
}
