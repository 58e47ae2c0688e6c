// Where the reader was on a page. It is kept in the browser's history, so Back and a reload return there.

export const recall = (name) => history.state?.[name];

export function remember(name, value) {
  history.replaceState({ ...history.state, [name]: value }, "");
}

let saving;
let returning = null;

/** The page fills in part by part, so this follows its growth until the reader moves or the place is reached. */
export function returnToScroll() {
  clearTimeout(saving);
  returning = recall("scroll") ?? 0;
  follow();
}

function follow() {
  if (returning === null) return;
  scrollTo(0, returning);
  if (scrollY >= returning - 1) returning = null;
}

const save = () => returning === null && remember("scroll", scrollY);

history.scrollRestoration = "manual";
new ResizeObserver(follow).observe(document.body);
for (const name of ["wheel", "pointerdown", "keydown"]) addEventListener(name, () => (returning = null));
addEventListener("click", save, { capture: true });
addEventListener("scroll", () => {
  clearTimeout(saving);
  saving = setTimeout(save, 400); // Safari limits how often the history may be written
});
