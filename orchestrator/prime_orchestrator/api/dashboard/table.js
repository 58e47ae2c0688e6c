// A list that the API pages and sorts, so that the page holds a few rows however large the pool is.

import { get } from "./api.js";
import { el, fill } from "./dom.js";
import { count } from "./format.js";
import { guard } from "./panel.js";
import { head } from "./parts.js";
import { recall, remember } from "./place.js";

/** A column is `{title, cell(item), number, wide, sort, hint}`. `cursor` is the field of a route that pages by `before`. */
export function table({ title, note, route, query = {}, columns, empty, rows = 10, sort: firstSort, cursor, total }) {
  // `starts` has the start of each page up to the one shown.
  let { starts, sort } = recall(route) ?? { starts: [null], sort: firstSort };
  let next;
  let asked = 0;

  const turn = (change) => async () => {
    const before = [starts, sort];
    change();
    fill(range, "Loading…");
    try {
      await draw();
      if (element.isConnected) remember(route, { starts, sort });
      if (element.getBoundingClientRect().top < 0) element.scrollIntoView();
    } catch (error) {
      [starts, sort] = before;
      fill(range, `That page could not be loaded. ${error.message}`);
      pager.hidden = false;
    }
  };
  const forward = () => {
    if (next !== starts.at(-1)) starts = [...starts, next];
  };
  const back = () => {
    if (starts.length > 1) starts = starts.slice(0, -1);
  };
  const reorder = (key) => turn(() => ([starts, sort] = [[null], sort === `-${key}` ? key : `-${key}`]));

  const heads = columns.map((column) =>
    el(
      column.number ? "th.number" : "th",
      { scope: "col", title: column.hint },
      sort && column.sort ? el("button", { click: reorder(column.sort) }, column.title) : column.title,
    ),
  );
  const body = el("tbody");
  const scroller = el("div.scroller", { hidden: "" }, el("table", el("thead", el("tr", heads)), body));
  const message = el("p.empty", { hidden: "" });
  const range = el("span.note");
  const buttons = [el("button", { click: turn(back) }, "Previous"), el("button", { click: turn(forward) }, "Next")];
  const pager = el("nav.pager", { hidden: "", "aria-label": `Pages of ${title}` }, range, buttons);

  function row(item) {
    const kind = (column) => `td${column.number ? ".number" : ""}${column.wide ? ".wide" : ""}`;
    const cell = (column) => el(kind(column), { "data-title": column.title }, [column.cell(item)]);
    return el("tr", columns.map(cell));
  }

  async function draw() {
    const mine = ++asked;
    const reply = await get(route, { ...query, sort, limit: rows + 1, [cursor ? "before" : "offset"]: starts.at(-1) });
    if (mine !== asked) return;
    const items = reply.slice(0, rows);
    const skipped = (starts.length - 1) * rows;
    const all = total?.();
    next = cursor ? items.at(-1)?.[cursor] : skipped + rows;
    fill(body, items.map(row));
    fill(message, skipped ? "The list ends before this page." : empty);
    fill(
      range,
      items.length > 0 && [`${count(skipped + 1)}–${count(skipped + items.length)}`, all > 0 && ` of ${count(all)}`],
    );
    columns.forEach(({ sort: key }, index) => {
      heads[index].ariaSort = key && sort === key ? "ascending" : sort === `-${key}` ? "descending" : null;
    });
    [scroller.hidden, message.hidden] = [!items.length, items.length > 0];
    [buttons[0].disabled, buttons[1].disabled] = [!skipped, reply.length <= rows];
    pager.hidden = buttons.every((button) => button.disabled);
  }

  const { status, load } = guard(`the ${route}`, draw);
  const element = el(`section.card.list.${route}`, head(title, note), status, scroller, message, pager);
  return { element, load };
}

export const number = (title, cell, more) => ({ title, cell, number: true, ...more });
export const wide = (title, cell) => ({ title, cell, wide: true });
