// A histogram that shows a bin's range and count on hover, on touch, or with the arrow keys.

import { addKeyHandlers, clamp, computePrecision, createElement, createMutedText } from "./elements.js";
import { createSvgElement, formatNumber, getPointerFraction } from "./elements.js";

const MAX_LABELED_BARS = 6;

export function createHistogramChart(histogram, label) {
  if (!histogram) return createMutedText("No finite values.");
  const { low, high, width, whole: isInteger, counts } = histogram;
  const formatValue = (value) => formatNumber(value, computePrecision(low, high));
  const maxCount = Math.max(...counts);
  const barWidth = Math.min(0.86, counts.length / 10);
  const bars = counts.map((count, bin) => {
    const height = count && Math.max(2, (100 * count) / maxCount); // a single outlier stays visible
    return createSvgElement("rect", { x: bin + (1 - barWidth) / 2, y: 100 - height, width: barWidth, height });
  });
  const area = createSvgElement("svg", { viewBox: `0 0 ${counts.length} 100`, preserveAspectRatio: "none" }, bars);
  const isDiscrete = low === high || (isInteger && counts.length <= MAX_LABELED_BARS); // one label per bar
  const labelValues = isDiscrete ? counts.map((_, bin) => low + bin) : [low, high];
  const labels = labelValues.map((value) => createElement("span", {}, formatValue(value)));
  const axis = createElement("div", { class: isDiscrete ? "axis discrete" : "axis" }, labels);
  const readout = createElement("output", {});
  const attributes = { class: "bars", tabindex: 0, role: "group", "aria-label": label };
  const node = createElement("div", attributes, area, axis, readout);

  let selectedBin = 0;
  function selectBin(bin) {
    bars[selectedBin].classList.remove("selected");
    selectedBin = clamp(bin, 0, counts.length - 1);
    bars[selectedBin].classList.add("selected");
    const binStart = low + selectedBin * width;
    const binEnd = Math.min(high, low + (selectedBin + 1) * width - (isInteger ? 1 : 0));
    const range = `${formatValue(binStart)}${binStart === binEnd ? "" : ` to ${formatValue(binEnd)}`}`;
    readout.textContent = `${range}: ${formatNumber(counts[selectedBin])}`;
  }
  const handlePointer = (event) => selectBin(Math.floor(getPointerFraction(area, event) * counts.length));
  node.addEventListener("pointerdown", handlePointer);
  node.addEventListener("pointermove", handlePointer);
  node.addEventListener("focus", () => selectBin(selectedBin));
  addKeyHandlers(node, { ArrowLeft: () => selectBin(selectedBin - 1), ArrowRight: () => selectBin(selectedBin + 1) });
  return node;
}
