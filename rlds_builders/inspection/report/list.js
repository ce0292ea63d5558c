// A sortable, searchable table of episodes. A column has a `name` and `cells`; the first contains the episode numbers.

import { clamp, createButton, createElement, createMutedText, formatCount, formatNumber } from "./elements.js";
import { replaceContentKeepingFocus } from "./elements.js";

const ROWS_PER_PAGE = 100;
const MAX_INSTRUCTION_OPTIONS = 1000;

const collator = new Intl.Collator("en", { numeric: true });
const isBlank = (cell) => cell === null || cell === "";

// Returns a comparator of row indices. Blank cells sort last in both directions, and NaN is the lowest number.
function createComparator({ numeric, cells }, sign) {
  const toNumber = (cell) => (cell === "NaN" ? -Infinity : Number(cell));
  const compareCells = numeric ? (cell, otherCell) => toNumber(cell) - toNumber(otherCell) || 0 : collator.compare;
  return (row, otherRow) =>
    isBlank(cells[row]) - isBlank(cells[otherRow]) || sign * compareCells(cells[row], cells[otherRow]);
}

function createInstructionFilter(cells) {
  const counts = new Map();
  for (const cell of cells) counts.set(cell ?? "", (counts.get(cell ?? "") ?? 0) + 1);
  const sortedEntries = [...counts].sort((entry, otherEntry) => otherEntry[1] - entry[1]);
  const mostFrequent = sortedEntries.slice(0, MAX_INSTRUCTION_OPTIONS);
  const options = mostFrequent.map(([text, count]) => new Option(`${formatNumber(count)} × ${text || "(none)"}`, text));
  const allOption = new Option(formatCount(counts.size - counts.has(""), "instruction"));
  return createElement("select", { "aria-label": "Instruction" }, allOption, options);
}

// Puts the columns that are named in `leadingNames` first, in that order.
export function orderColumns(columns, leadingNames) {
  const leadingColumns = leadingNames.flatMap((name) => columns.find((column) => column.name === name) ?? []);
  return [...new Set([...leadingColumns, ...columns])];
}

export class EpisodeList {
  search = createElement("input", { type: "search", placeholder: "Search", "aria-label": "Search" });

  #columns;
  #episodeNumbers;
  #onSelect;
  #canOpen;
  #instructionFilter;
  #sortState = { column: null, sign: 1 };
  #rows = []; // the indices of the rows that match the filters, in sort order
  #pageIndex = 0;
  #selectedRow = -1;
  #head = createElement("tr", {});
  #body = createElement("tbody", {});
  #pager = createElement("div", { class: "pager" });
  #table = createElement("table", {}, createElement("thead", {}, this.#head), this.#body);
  #scrollBox = createElement("div", { class: "rows" }, this.#table);

  constructor(columns, onSelect, canOpen) {
    this.#columns = columns;
    this.#episodeNumbers = columns[0].cells;
    this.#onSelect = onSelect;
    this.#canOpen = canOpen;
    const instructions = this.#getColumnCells("instruction");
    this.#instructionFilter = instructions && createInstructionFilter(instructions);
    const filters = createElement("div", { class: "filters" }, this.search, this.#instructionFilter);
    filters.addEventListener("input", () => this.#filterAndSort());
    this.search.addEventListener("keydown", (event) => event.key === "Escape" && this.#clearSearch());
    this.node = createElement("div", { class: "list" }, filters, this.#scrollBox, this.#pager);
    this.#head.append(...columns.map((column) => this.#createHeaderCell(column)));
    this.#filterAndSort();
  }

  #clearSearch() {
    this.search.value = "";
    this.#filterAndSort();
    this.selectEpisode(this.#episodeNumbers[this.#selectedRow]);
  }

  #getColumnCells(name) {
    return this.#columns.find((column) => column.name === name)?.cells;
  }

  // Returns the cells of `episode` by column name.
  getEpisodeCells(episode) {
    const row = this.#episodeNumbers.indexOf(episode);
    return Object.fromEntries(this.#columns.map(({ name, cells }) => [name, cells[row]]));
  }

  // Sets the cells of column `name` from `cellByEpisode`.
  // Rows keep their order and their elements, so that a click or the focus on a row survives the update.
  updateColumn(name, cellByEpisode) {
    const column = this.#columns.find((candidate) => candidate.name === name);
    const { cells } = column;
    this.#episodeNumbers.forEach((episode, row) => {
      if (cellByEpisode.has(episode)) cells[row] = cellByEpisode.get(episode);
    });
    this.#body.querySelectorAll(`[data-column="${name}"]`).forEach((node, index) => {
      const text = cells[this.#rows[this.#pageIndex * ROWS_PER_PAGE + index]];
      if (node.title !== text) node.title = node.textContent = text;
    });
    this.#hideBlankColumns();
  }

  #hideBlankColumns() {
    this.#columns.forEach(({ cells }, index) => {
      const isHidden = cells.every(isBlank);
      for (const rowElement of [this.#head, ...this.#body.children]) rowElement.children[index].hidden = isHidden;
    });
  }

  // Returns the episode at `offset` from the selected one, among the listed episodes that can be opened.
  findAdjacentEpisode(offset) {
    const rows = this.#rows.filter((row) => this.#canOpen(this.#episodeNumbers[row]));
    const index = rows.indexOf(this.#selectedRow);
    return this.#episodeNumbers[rows[index < 0 ? 0 : index + offset]];
  }

  selectEpisode(episode) {
    this.#selectedRow = this.#episodeNumbers.indexOf(episode);
    const index = this.#rows.indexOf(this.#selectedRow);
    if (index >= 0) this.#pageIndex = Math.floor(index / ROWS_PER_PAGE);
    this.#renderPage();
    const rowElement = this.#body.querySelector("[aria-current=true]");
    if (!rowElement) return;
    const top = rowElement.offsetTop - this.#head.offsetHeight;
    const bottom = rowElement.offsetTop + rowElement.offsetHeight;
    this.#scrollBox.scrollTop = clamp(this.#scrollBox.scrollTop, bottom - this.#scrollBox.clientHeight, top);
  }

  #createHeaderCell(column) {
    const sortByColumn = () => {
      const sign = this.#sortState.column === column ? -this.#sortState.sign : 1;
      this.#sortState = { column, sign };
      for (const headerCell of this.#head.children) headerCell.removeAttribute("aria-sort");
      node.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      this.#filterAndSort();
    };
    const label = createButton({}, sortByColumn, column.name.replace(/^episode_metadata\//, ""));
    const node = createElement("th", { class: column.numeric ? "numeric" : "" }, label);
    return node;
  }

  // Each search word must equal the episode number or be a substring of a text cell.
  #filterAndSort() {
    const words = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const textColumns = this.#columns.filter((column) => !column.numeric).map((column) => column.cells);
    const containsWord = (row, word) =>
      String(this.#episodeNumbers[row]) === word ||
      textColumns.some((cells) => cells[row]?.toLowerCase().includes(word));
    const instructions = this.#instructionFilter?.selectedIndex > 0 && this.#getColumnCells("instruction");
    const selectedInstruction = this.#instructionFilter?.value;
    const isMatch = (row) =>
      (!instructions || (instructions[row] ?? "") === selectedInstruction) &&
      words.every((word) => containsWord(row, word));
    this.#rows = [...this.#episodeNumbers.keys()].filter(isMatch);
    if (this.#sortState.column) this.#rows.sort(createComparator(this.#sortState.column, this.#sortState.sign));
    this.#showPage(0);
  }

  #showPage(pageIndex) {
    this.#pageIndex = pageIndex;
    this.#renderPage();
    this.#scrollBox.scrollTop = 0;
  }

  #renderPage() {
    const [startIndex, rowCount] = [this.#pageIndex * ROWS_PER_PAGE, this.#rows.length];
    const rows = this.#rows.slice(startIndex, startIndex + ROWS_PER_PAGE);
    replaceContentKeepingFocus(this.#body, rows.map((row) => this.#createRow(row)));
    this.#hideBlankColumns();
    const createPageButton = (label, text, offset, isEnabled) =>
      createButton(
        { "aria-label": label, ...(!isEnabled && { disabled: "" }) },
        () => this.#showPage(this.#pageIndex + offset),
        text,
      );
    const isPaged = rowCount > ROWS_PER_PAGE;
    const range = isPaged ? `${formatNumber(startIndex + 1)} to ${formatNumber(startIndex + rows.length)} of ` : "";
    replaceContentKeepingFocus(
      this.#pager,
      createMutedText(range + formatCount(rowCount, "episode")),
      isPaged && createPageButton("Previous page", "‹", -1, startIndex > 0),
      isPaged && createPageButton("Next page", "›", 1, startIndex + ROWS_PER_PAGE < rowCount),
    );
  }

  #createRow(row) {
    const episode = this.#episodeNumbers[row];
    const canOpen = this.#canOpen(episode);
    const cells = this.#columns.slice(1).map(({ name, numeric, cells }) => {
      const text = typeof cells[row] === "number" ? formatNumber(cells[row], 4) : (cells[row] ?? "");
      return createElement("td", { class: numeric ? "numeric" : "", "data-column": name, title: text }, text);
    });
    const text = String(episode);
    const label = canOpen ? createElement("button", { "aria-label": `Episode ${episode}` }, text) : text;
    const attributes = { class: canOpen ? "openable" : "", "aria-current": row === this.#selectedRow };
    const rowElement = createElement("tr", attributes, createElement("td", { class: "numeric" }, label), cells);
    if (canOpen) rowElement.addEventListener("click", () => this.#onSelect(episode));
    return rowElement;
  }
}
