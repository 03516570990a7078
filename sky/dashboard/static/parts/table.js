// Sortable column headers and pages, for tables that the server sorts.

import { count } from "../format.js";
import { html } from "../html.js";
import { setParams } from "../router.js";

/** A table that scrolls sideways must take the focus, or the keyboard could not scroll it. */
export const Table = ({ label, className = "", children }) => html`
  <div class="table-frame" tabindex="0" role="group" aria-label="${label} table">
    <table class=${className} aria-label=${label}>
      ${children}
    </table>
  </div>
`;

/** `first` is the order that a first click gives. An empty one leaves it to the server. */
export function SortHeader({ label, column, sort, order, first = "ascending", className = "" }) {
  const isSorted = sort === column;
  const next = isSorted ? (order === "ascending" ? "descending" : "ascending") : first;
  return html`
    <th scope="col" class=${className} aria-sort=${isSorted ? order : null}>
      <button class="sort" onClick=${() => setParams({ sort: column, order: next, page: "" })}>${label}</button>
    </th>
  `;
}

export function Pager({ page, pages, children }) {
  // A disabled button would lose the focus, so one that leads nowhere is only marked as such.
  const step = (label, to) => {
    const isOff = to < 1 || to > pages;
    return html`<button aria-disabled=${isOff} onClick=${() => isOff || setParams({ page: to > 1 ? to : "" })}>
      ${label}
    </button>`;
  };
  return html`
    <footer class="pager">
      <span class="muted">${children}</span>
      ${
        pages > 1 &&
        html`<nav aria-label="Pages">
          <span class="muted">Page ${count(page)} of ${count(pages)}</span>
          ${step("Previous", page - 1)} ${step("Next", page + 1)}
        </nav>`
      }
    </footer>
  `;
}
