// Plays one episode at a time. The cursor moves only after the frames of its step have loaded, so both stay in sync.

import { createCameraView } from "./cameras.js";
import { createCurveChart } from "./curves.js";
import { clamp, createButton, createElement, createPathLabel, formatNumber, replaceContent } from "./elements.js";
import { setStyles } from "./elements.js";

const DEFAULT_FPS = 15; // steps per second, if the dataset declares no fps
const SPEEDS = [0.25, 0.5, 1, 2, 4, 16];
const DISPLAY_FPS = 60;
const PREFETCH_FRAME_COUNT = 4;
const CAMERAS_PER_ROW = 4;

const createSpeedOption = (speed) => new Option(`${speed}×`, speed, speed === 1, speed === 1);
const waitForNextPaint = () => new Promise(requestAnimationFrame);

function createStepText(changes, node) {
  return { node, showRow: (row) => (node.textContent = changes.findLast(([startRow]) => startRow <= row)?.[1] ?? "") };
}

function createLabeledText({ path, changes }) {
  const { node, showRow } = createStepText(changes, createElement("span", {}));
  return { node: createElement("div", {}, createPathLabel(path), node), showRow };
}

// Fires "step" whenever the displayed step changes.
export class EpisodePlayer extends EventTarget {
  episode = null;
  step = 0; // the displayed step
  heading = createElement("div", { class: "heading" });
  stage = createElement("div", { class: "stage" });
  slider = createElement("input", { type: "range", min: 0, value: 0, "aria-label": "Step" });

  #playButton = createButton({ class: "primary" }, () => this.togglePlayback(), "Play");
  #stepCounter = createElement("output", { "aria-live": "off" });
  #speedSelect = createElement("select", { "aria-label": "Speed" }, SPEEDS.map(createSpeedOption));
  #cameraGrid = createElement("div", { class: "cameras" });
  #selectedLines = new Map(); // persists across episodes
  #cameras = [];
  #stepViews = [];
  #targetRow = 0; // the row that is displayed or loading
  #loadPromise = null;
  #playback = null;

  #controls = createElement(
    "div",
    { class: "controls" },
    this.#playButton,
    createButton({ "aria-label": "Previous step" }, () => this.moveCursor(-1), "‹"),
    createButton({ "aria-label": "Next step" }, () => this.moveCursor(1), "›"),
    this.#speedSelect,
    this.slider,
    this.#stepCounter,
  );

  // The controls and the frames stay at the top of the window while the curves scroll.
  pinned = createElement("div", { class: "pinned" }, this.#controls, this.#cameraGrid);

  constructor() {
    super();
    const updatePinnedHeight = () => setStyles(this.stage, { "--pinned-height": `${this.pinned.offsetHeight}px` });
    new ResizeObserver(updatePinnedHeight).observe(this.pinned);
    this.slider.addEventListener("input", () => this.seekStep(this.slider.valueAsNumber));
    this.#speedSelect.addEventListener("change", () => this.slider.focus());
  }

  async openEpisode(episode, step) {
    episode.steps ??= Array.from({ length: episode.length }, (_, index) => index);
    const createView = (camera, index) => createCameraView(camera, index, episode);
    const cameras = episode.length ? episode.cameras.map(createView) : [];
    this.closeEpisode(clamp(step, 0, episode.length - 1));
    this.episode = episode;
    this.#cameras = cameras;
    this.slider.max = episode.length - 1;
    const { fps } = episode;
    this.#speedSelect.title = fps ? `1× is ${formatNumber(fps)} steps per second` : "The rate is unknown";
    // Until the frames are decoded the grid is empty, and a shorter page would lose its scroll position.
    setStyles(this.#cameraGrid, { "min-height": `${this.#cameraGrid.offsetHeight}px` });
    this.#buildLayout(episode);
    await this.seekStep(step);
    if (episode === this.episode) this.#cameraGrid.style.removeProperty("min-height");
  }

  // Stops responding to input until the next episode opens, at `nextStep`.
  closeEpisode(nextStep) {
    this.pause();
    this.#loadPromise = null;
    this.episode = null;
    this.step = nextStep;
  }

  #buildLayout(episode) {
    const createChart = (curve) => createCurveChart(curve, episode, (step) => this.seekStep(step), this.#selectedLines);
    const headline = createElement("p", { class: "instruction" });
    const instruction = episode.instruction && createStepText(episode.instruction, headline);
    const [expanded, collapsed] = [false, true].map((isCollapsed) => ({
      curves: episode.curves.filter((curve) => curve.folded === isCollapsed).map(createChart),
      texts: episode.texts.filter((text) => text.folded === isCollapsed).map(createLabeledText),
    }));
    const createGroup = (name, views) => createElement("div", { class: name }, views.map((view) => view.node));
    const createGroups = ({ curves, texts }) => [createGroup("curves", curves), createGroup("text-fields", texts)];
    const fields = [...episode.curves, ...episode.texts];
    const collapsedPaths = fields.filter((field) => field.folded).map((field) => field.path);
    const summary = createElement("summary", { class: "muted" }, `Auxiliary fields: ${collapsedPaths.join(", ")}`);
    replaceContent(this.heading, instruction?.node);
    const rowCount = Math.ceil(this.#cameras.length / CAMERAS_PER_ROW) || 1;
    const columnCount = Math.ceil(this.#cameras.length / rowCount);
    setStyles(this.#cameraGrid, { "--rows": rowCount, "--columns": columnCount });
    replaceContent(this.#cameraGrid, this.#cameras.map((camera) => camera.node));
    replaceContent(this.stage, createGroups(expanded));
    if (collapsedPaths.length) this.stage.append(createElement("details", {}, summary, createGroups(collapsed)));
    this.#stepViews = [instruction ?? [], ...Object.values(expanded), ...Object.values(collapsed)].flat();
  }

  seekStep(step) {
    this.pause();
    return this.episode && this.#requestRow(this.#findRow(step));
  }

  moveCursor(rowOffset) {
    this.pause();
    return this.episode && this.#requestRow(this.#targetRow + rowOffset);
  }

  pause() {
    this.#playback = null;
    this.#playButton.textContent = "Play";
  }

  togglePlayback() {
    return this.#playback ? this.pause() : this.episode && this.#runPlayback();
  }

  // The elapsed time determines the step, so slow frames are skipped and the playback rate stays correct.
  async #runPlayback() {
    const playback = (this.#playback = Symbol());
    const { steps, fps } = this.episode;
    this.#playButton.textContent = "Pause";
    if (this.#targetRow === steps.length - 1) await this.#requestRow(0);
    let [clockStep, previousTime] = [steps[this.#targetRow], await waitForNextPaint()];
    while (this.#playback === playback) {
      const rate = (fps ?? DEFAULT_FPS) * this.#speedSelect.value;
      const stride = Math.ceil(rate / DISPLAY_FPS);
      const row = this.#findRow(clockStep >= steps.at(-1) ? clockStep : clockStep - (clockStep % stride));
      const rowPromise = row > this.#targetRow && this.#requestRow(row);
      for (let offset = 1; offset <= PREFETCH_FRAME_COUNT; offset++) {
        const step = clockStep - (clockStep % stride) + offset * stride;
        if (step < steps.at(-1)) this.#cameras.forEach((camera) => camera.loadFrame(step));
      }
      await rowPromise;
      if (row === steps.length - 1 && this.#playback === playback) return this.pause();
      const now = await waitForNextPaint();
      clockStep += (rate * (now - previousTime)) / 1000;
      previousTime = now;
    }
  }

  #findRow(step) {
    const { steps, length } = this.episode;
    return steps.length === length ? Math.floor(step) : steps.findLastIndex((candidate) => candidate <= step);
  }

  // If frames are still loading, only the most recently requested row is shown next.
  #requestRow(row) {
    const { episode } = this;
    if (!episode.length) return this.#showEmptyEpisode();
    this.#targetRow = clamp(row, 0, episode.steps.length - 1);
    this.slider.value = episode.steps[this.#targetRow];
    return (this.#loadPromise ??= this.#loadUntilCurrent(episode));
  }

  async #loadUntilCurrent(episode) {
    for (let row = -1; row !== this.#targetRow; ) {
      row = this.#targetRow;
      const showFunctions = await Promise.all(this.#cameras.map((camera) => camera.loadFrame(episode.steps[row])));
      if (episode !== this.episode) return;
      showFunctions.forEach((showFrame) => showFrame());
      this.#showRow(row);
    }
    this.#loadPromise = null;
  }

  #showRow(row) {
    const { steps, fps, finalObservation } = this.episode;
    this.step = steps[row];
    const labels = [`step ${formatNumber(this.step)} of ${formatNumber(steps.at(-1))}`];
    if (finalObservation && row === steps.length - 1) labels.push("padding");
    else if (fps) labels.push(`${(this.step / fps).toFixed(2)} s`);
    this.#stepCounter.textContent = labels.join(" · ");
    for (const view of this.#stepViews) view.showRow(row);
    this.dispatchEvent(new Event("step"));
  }

  #showEmptyEpisode() {
    this.step = 0;
    this.#stepCounter.textContent = "no steps";
  }
}
