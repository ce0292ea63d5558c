// The cards that summarize a dataset, in the report and in `view`. overview.py supplies their data.

import { computePrecision, createCard, createElement, createMutedText, createPathLabel } from "./elements.js";
import { createTitleRow, formatCount, formatNumber, setStyles } from "./elements.js";
import { createHistogramChart } from "./histograms.js";

const MAX_EXPANDED_DIMENSIONS = 128; // A field with more dimensions is collapsed, and is rendered when it is expanded.

function createKeyValueTable(rows) {
  const createRow = ([name, value]) =>
    createElement("tr", {}, createElement("td", { class: "path" }, name), createElement("td", {}, value));
  return createElement("table", { class: "pairs" }, rows.map(createRow));
}

function createHistogramCard(title, summaryValues, histogram, exclusionNote) {
  if (!summaryValues) return createCard(title, "", exclusionNote || createMutedText("None in this dataset."));
  const formatValue = (value) => formatNumber(value, computePrecision(summaryValues.min, summaryValues.max));
  const { mean, std, median } = summaryValues;
  const caption = `mean ${formatValue(mean)} ± ${formatNumber(std)}, median ${formatValue(median)}`;
  return createCard(title, caption, createHistogramChart(histogram, title), exclusionNote);
}

// Returns a note on the episodes whose return is NaN or infinite, which the list's cells store as strings.
function createNonFiniteNote([episodes, ...columns]) {
  const returns = columns.find((column) => column.name === "return")?.cells ?? [];
  const rows = [...returns.keys()].filter((row) => typeof returns[row] === "string");
  const firstText = `${returns[rows[0]]} in episode ${episodes.cells[rows[0]]}`;
  const othersText = rows.length > 1 ? `, and ${formatCount(rows.length - 1, "other")}` : "";
  const message = `Excluded from the histogram: ${firstText}${othersText}.`;
  return rows.length && createElement("p", { class: "error-message" }, message);
}

function createEndingsCard({ endings, final_observations: finalObservations, splits, episodes }) {
  const rows = Object.entries(endings).filter(([name, count]) => count || ["terminated", "truncated"].includes(name));
  for (const [name, count] of Object.entries(finalObservations)) {
    if (count) rows.push([`final observation ${name}`, count]);
  }
  if (Object.keys(splits).length > 1) {
    rows.push(...Object.entries(splits).map(([name, count]) => [`split ${name}`, count]));
  }
  const cells = rows.flatMap(([name, count]) => [
    createElement("span", {}, name),
    createElement(
      "div",
      { class: "track" },
      setStyles(createElement("div", {}), { width: `${(100 * count) / (episodes || 1)}%` }),
    ),
    createElement("span", {}, formatNumber(count)),
  ]);
  return createCard("Endings", "episodes", createElement("div", { class: "proportions" }, cells));
}

function createDimensionCell(name, { histogram, mean, std, min, max, p01, p99 }) {
  const formatValue = (value) => formatNumber(value, computePrecision(min, max));
  return createElement(
    "div",
    {},
    createTitleRow(createPathLabel(name), createMutedText(`${formatValue(mean)} ± ${formatNumber(std)}`)),
    createHistogramChart(histogram, `Histogram ${name}`),
    createMutedText(`98% in ${formatValue(p01)} to ${formatValue(p99)}`),
  );
}

function createFieldDistribution({ path, names, total, count, sampled, dimensions }) {
  const captions = [`${formatNumber(count)} steps`];
  if (sampled < count) captions.push(`histograms from ${formatNumber(sampled)} of them`);
  if (dimensions.length < total) {
    captions.push(`first ${formatNumber(dimensions.length)} of ${formatNumber(total)} dimensions`);
  }
  const grid = createElement("div", { class: "dimensions" });
  const summary = createElement("summary", {}, createPathLabel(path), createMutedText(captions.join(", ")));
  const details = setStyles(createElement("details", {}, summary, grid), { "--span": Math.min(total, 6) });
  const createCells = () => dimensions.map((dimension, index) => createDimensionCell(names[index], dimension));
  const renderGrid = () => details.open && !grid.firstChild && grid.append(...createCells());
  details.addEventListener("toggle", renderGrid);
  details.open = total <= MAX_EXPANDED_DIMENSIONS;
  renderGrid();
  return details;
}

// `columns` are the columns of the episode list, from list_columns.py.
export function createSummaryRow(statistics, columns) {
  return createElement(
    "div",
    { class: "row" },
    createHistogramCard("Return", statistics.returns, statistics.returnHistogram, createNonFiniteNote(columns)),
    createHistogramCard("Length in actions", statistics.lengths, statistics.lengthHistogram),
    createEndingsCard(statistics),
  );
}

export function createDistributionsCard({ distributions }) {
  const fields = createElement("div", { class: "fields" }, distributions.map(createFieldDistribution));
  return distributions.length && createCard("Distributions", "mean ± std, without padding steps", fields);
}

export function createSchemaRow({ fields, metadata }) {
  const metadataCard = metadata.length && createCard("Metadata", "", createKeyValueTable(metadata));
  return createElement("div", { class: "row" }, createCard("Schema", "", createKeyValueTable(fields)), metadataCard);
}
