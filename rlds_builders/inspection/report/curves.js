// A chart of a field's values over an episode, with one line per dimension. A "row" is an index into the loaded steps.
// If the steps are subsampled, `lows` and `highs` contain the minimum and maximum between each row and the next.

import { computePrecision, createButton, createElement, createMutedText, createPathLabel } from "./elements.js";
import { createSvgElement, createTitleRow, formatNumber, getPointerFraction, replaceContent } from "./elements.js";

const CHART_WIDTH = 1000;
const CHART_MARGIN = 4;

const getLineColor = (index) => `oklch(${[0.6, 0.72, 0.52][index % 3]} 0.16 ${(262 + index * 137.5) % 360})`;
const decodeBase64 = (base64) => Uint8Array.from(atob(base64), (char) => char.charCodeAt(0));

function decodeLines({ names, bits, values, lows, highs }, rowCount) {
  const toFloats = (base64) => base64 && new (bits === 32 ? Float32Array : Float64Array)(decodeBase64(base64).buffer);
  const arrays = [values, lows, highs].map(toFloats);
  return names.map((name, index) => {
    const sliceLine = (array) => array?.subarray(index * rowCount, (index + 1) * rowCount);
    const [values, lows = values, highs = values] = arrays.map(sliceLine);
    const low = lows.reduce((min, value) => (value < min && value > -Infinity ? value : min), Infinity);
    const high = highs.reduce((max, value) => (value > max && value < Infinity ? value : max), -Infinity);
    return { name, values, lows, highs, low, high, color: getLineColor(index) };
  });
}

// Returns SVG path data. Rows with the same value in `xs` become one vertical stroke from `lows` to `highs`.
function buildPathData({ lows, highs }, xs, toY) {
  const commands = [];
  for (let row = 0, isConnected = false; row < xs.length; ) {
    const x = xs[row];
    let [low, high] = [Infinity, -Infinity];
    for (; xs[row] === x; row++) {
      if (Number.isFinite(lows[row])) [low, high] = [Math.min(low, lows[row]), Math.max(high, highs[row])];
    }
    if (low <= high) commands.push(`${isConnected ? "L" : "M"}${x} ${toY(low).toFixed(1)}V${toY(high).toFixed(1)}`);
    isConnected = low <= high;
  }
  return commands.join("");
}

// `seek` is called with the step under the pointer.
// `selectedLines` maps a field's path to the index of its only visible line.
export function createCurveChart(curve, { steps, finalObservation }, seek, selectedLines) {
  const lines = decodeLines(curve, steps.length);
  const isReal = decodeBase64(curve.real);
  const lastStep = steps.at(-1);
  const toX = (step) => Math.round(CHART_MARGIN + ((CHART_WIDTH - 2 * CHART_MARGIN) * step) / (lastStep || 1));
  const xs = steps.map(toX);
  const isPadding = (row) => finalObservation && row === steps.length - 1 && !isReal[row];

  const paths = createSvgElement("g", {});
  const cursor = createElement("div", { class: "cursor" });
  const paddingX = Math.min(((xs.at(-2) ?? 0) + xs.at(-1)) / 2, CHART_WIDTH - 2 * CHART_MARGIN);
  const padding =
    isPadding(steps.length - 1) && createSvgElement("rect", { x: paddingX, width: CHART_WIDTH, height: 100 });
  const viewBox = `0 0 ${CHART_WIDTH} 100`;
  const area = createSvgElement("svg", { viewBox, preserveAspectRatio: "none" }, padding, paths);
  const scale = createElement("div", { class: "scale" });
  const plot = createElement("div", { class: "plot" }, scale, createElement("div", { class: "area" }, area, cursor));
  const readouts = lines.map(() => createElement("output", { "aria-live": "off" }));
  const legendButtons = lines.map((line, index) => {
    const swatch = createElement("i", {});
    swatch.style.background = line.color;
    return createButton({}, () => toggleLine(index), swatch, createMutedText(line.name), readouts[index]);
  });

  function toggleLine(index) {
    selectedLines.set(curve.path, selectedLines.get(curve.path) === index ? undefined : index);
    drawLines();
    plot.scrollIntoView({ block: "nearest" });
  }

  function drawLines() {
    const selectedLine = lines[selectedLines.get(curve.path)];
    const visibleLines = selectedLine ? [selectedLine] : lines;
    const low = Math.min(...visibleLines.map((line) => line.low));
    const high = Math.max(...visibleLines.map((line) => line.high));
    const toY = (value) => (high > low ? 92 - 84 * ((value / 2 - low / 2) / (high / 2 - low / 2)) : 50);
    const createPath = (line) => createSvgElement("path", { d: buildPathData(line, xs, toY), stroke: line.color });
    replaceContent(paths, visibleLines.map(createPath));
    const axisLimits = high > low ? [high, low] : [high].filter(Number.isFinite);
    const createLabel = (limit) => createElement("span", {}, formatNumber(limit, computePrecision(low, high)));
    replaceContent(scale, axisLimits.map(createLabel));
    legendButtons.forEach((button, index) => button.setAttribute("aria-pressed", lines[index] === selectedLine));
  }
  drawLines();

  for (const eventType of ["pointerdown", "pointermove"]) {
    area.addEventListener(eventType, (event) => {
      if (event.buttons) seek(Math.round(getPointerFraction(area, event) * lastStep));
    });
  }
  const isScalar = lines.length === 1 && !lines[0].name;
  const truncationNote =
    lines.length < curve.dimensions && createMutedText(`first ${lines.length} of ${formatNumber(curve.dimensions)}`);
  const node = createElement(
    "div",
    { class: "curve", role: "group", "aria-label": curve.path },
    createTitleRow(createPathLabel(curve.path), isScalar ? readouts[0] : truncationNote),
    plot,
    !isScalar && createElement("div", { class: "legend" }, legendButtons),
  );
  function showRow(row) {
    cursor.style.translate = `${(100 * xs[row]) / CHART_WIDTH}%`;
    const placeholder = isPadding(row) ? "padding" : "none";
    lines.forEach(({ values, low, high }, index) => {
      readouts[index].textContent = isReal[row] ? formatNumber(values[row], computePrecision(low, high)) : placeholder;
    });
  }
  return { node, showRow };
}
