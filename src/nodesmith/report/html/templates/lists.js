"use strict";
// Filters, sorts and pages each listing. Rows are only ever moved, never built, so no text can become markup.

const MORE = 100;
const byName = new Intl.Collator("en", { numeric: true }).compare;
const texts = new WeakMap();

function textOf(row) {
  if (!texts.has(row)) {
    const walker = document.createTreeWalker(row, NodeFilter.SHOW_TEXT);
    const pieces = [];
    while (walker.nextNode()) pieces.push(walker.currentNode.data);
    texts.set(row, pieces.join(" ").replaceAll("/ ", "/").toLowerCase()); // a name may break after a slash
  }
  return texts.get(row);
}

function sorted(rows, key) {
  if (!key) return rows;
  if (key === "name") return rows.sort((a, b) => byName(a.cells[0].firstChild.data, b.cells[0].firstChild.data));
  const fullness = (row) => Number(row.dataset[key] ?? 101);
  return rows.sort((a, b) => fullness(a) - fullness(b));
}

for (const listing of document.querySelectorAll(".listing")) {
  const find = (selector) => listing.querySelector(selector);
  const body = find("tbody"), more = find(".paging button"), controls = find(".controls");
  const rows = [...body.rows, ...find("template").content.children];
  const page = Number(listing.dataset.page);
  let matching = rows;

  const show = (count) => {
    body.replaceChildren(...matching.slice(0, count));
    const shown = body.rows.length, total = matching.length.toLocaleString("en");
    more.hidden = shown === matching.length;
    find("[role=status]").textContent =
      !shown ? "Nothing matches." : shown < rows.length ? `${shown.toLocaleString("en")} of ${total}` : "";
  };

  more.addEventListener("click", () => {
    const next = matching[body.rows.length];
    show(body.rows.length + MORE);
    next.tabIndex = -1; // the keyboard goes on from the first new row
    next.focus();
  });

  if (controls) {
    controls.hidden = false;
    controls.addEventListener("input", () => {
      const words = find("input").value.toLowerCase().split(/\s+/).filter(Boolean);
      const only = find("[data-only]")?.value;
      const wanted = (row) => (!only || row.className === only) && words.every((word) => textOf(row).includes(word));
      matching = sorted(rows.filter(wanted), find("[data-sort]")?.value);
      show(page);
    });
  }
  show(page);
}
