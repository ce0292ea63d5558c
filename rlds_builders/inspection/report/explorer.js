// Combines the episode list and the player, with keyboard shortcuts and a URL hash that stores the episode and step.

import { addKeyHandlers, createButton, createElement, createMutedText, formatNumber } from "./elements.js";
import { EpisodeList } from "./list.js";
import { EpisodePlayer } from "./player.js";

const HASH_UPDATE_DELAY = 200; // in ms; browsers rate-limit history updates
const SHIFT_STEP_COUNT = 10;

// `loadEpisode(episodeNumber)` returns an episode. Fires "select" when an episode is highlighted, before it has loaded.
export class EpisodeExplorer extends EventTarget {
  player = new EpisodePlayer();
  panel = createElement("div", { class: "panel" }); // The page adds its own controls here.

  #loadEpisode;
  #canOpen;
  #latestRequest;
  #hashTimer;
  #loadPromise = Promise.resolve();
  #heading = createElement("h3", { tabindex: -1 });
  #subtitle = createMutedText("");
  #title = createElement(
    "div",
    { class: "episode-title" },
    this.#heading,
    this.#subtitle,
    createButton({ "aria-label": "Previous episode" }, () => this.openAdjacent(-1), "‹"),
    createButton({ "aria-label": "Next episode" }, () => this.openAdjacent(1), "›"),
  );
  #errorMessage = createElement("p", { class: "error-message", role: "alert" });
  #content = createElement("div", { class: "content", hidden: "" });

  constructor({ columns, loadEpisode, canOpen = () => true }) {
    super();
    this.#loadEpisode = loadEpisode;
    this.#canOpen = canOpen;
    this.list = new EpisodeList(columns, (episode) => this.#handleRowClick(episode), canOpen);
    const { heading, pinned, stage } = this.player;
    this.#content.append(heading, pinned, stage);
    const children = [this.#title, this.#errorMessage, this.panel, this.#content];
    const episodePane = createElement("div", { class: "episode" }, children);
    this.node = createElement("div", { class: "explorer" }, this.list.node, episodePane);
    this.player.addEventListener("step", () => this.#scheduleHashUpdate());
  }

  // The number of the highlighted episode, even if it is still loading or cannot be read.
  episodeNumber;

  // Opens the episode in the URL hash, or else `defaultEpisode`. Shortcuts apply while the focus is inside `keyTarget`.
  initNavigation(keyTarget, defaultEpisode = this.list.findAdjacentEpisode(0)) {
    const { player } = this;
    const createMoveHandler = (sign) => (event) =>
      this.runWhenLoaded(() => player.moveCursor(sign * (event.shiftKey ? SHIFT_STEP_COUNT : 1)));
    this.bindKeys(keyTarget, {
      " ": (event) => event.repeat || this.runWhenLoaded(() => player.togglePlayback()),
      ArrowLeft: createMoveHandler(-1),
      ArrowRight: createMoveHandler(1),
      n: () => this.openAdjacent(1),
      p: () => this.openAdjacent(-1),
      "/": () => this.list.search.focus(),
    });
    const openFromHash = () => {
      const hash = new URLSearchParams(location.hash.slice(1));
      const [episode, step] = ["episode", "step"].map((name) => Number.parseInt(hash.get(name)));
      const isKnown = this.list.getEpisodeCells(episode).episode === episode && this.#canOpen(episode);
      return isKnown ? this.openEpisode(episode, step || 0) : this.openEpisode(defaultEpisode);
    };
    addEventListener("hashchange", openFromHash);
    return openFromHash();
  }

  // Registers the key `handlers` on `keyTarget`. They are not called while the explorer is hidden.
  bindKeys(keyTarget, handlers) {
    addKeyHandlers(keyTarget, handlers, () => !this.node.closest("[hidden]"));
  }

  // Calls `action` once the highlighted episode is in the player, unless another is highlighted by then.
  async runWhenLoaded(action) {
    const request = this.#latestRequest;
    await this.#loadPromise;
    if (request === this.#latestRequest) action();
  }

  seekStep(step) {
    return this.runWhenLoaded(() => this.player.seekStep(step));
  }

  openAdjacent(offset) {
    return this.openEpisode(this.list.findAdjacentEpisode(offset));
  }

  #handleRowClick(episode) {
    this.openEpisode(episode);
    (this.#content.hidden ? this.#heading : this.player.slider).focus();
  }

  async openEpisode(episode, step = 0) {
    if (episode === undefined) return;
    const request = (this.#latestRequest = Symbol());
    clearTimeout(this.#hashTimer);
    this.episodeNumber = episode;
    this.player.closeEpisode(step);
    this.list.selectEpisode(episode);
    this.#showTitle([]);
    this.#errorMessage.textContent = "";
    this.#content.ariaBusy = true;
    this.dispatchEvent(new Event("select"));
    const response = Promise.resolve(this.#loadEpisode(episode)).catch((error) => error);
    let firstFrames;
    this.#loadPromise = response.then((episodeOrError) => {
      if (request === this.#latestRequest) firstFrames = this.#showEpisode(episodeOrError, step);
    });
    await this.#loadPromise;
    await firstFrames;
  }

  // `episodeOrError` is the episode, or the error that loading it raised.
  #showEpisode(episodeOrError, step) {
    const hasFailed = episodeOrError instanceof Error;
    this.#showTitle(hasFailed ? [] : episodeOrError.endings);
    this.#errorMessage.textContent = hasFailed ? episodeOrError.message : "";
    if (hasFailed && this.#content.contains(document.activeElement)) this.#heading.focus();
    this.#content.hidden = hasFailed;
    this.#content.ariaBusy = false;
    return hasFailed || this.player.openEpisode(episodeOrError, step);
  }

  #showTitle(endings) {
    const cells = this.list.getEpisodeCells(this.episodeNumber);
    const returnText = (cells.return ?? null) !== null && `return ${formatNumber(Number(cells.return), 4)}`;
    this.#heading.textContent = `Episode ${this.episodeNumber}`;
    this.#subtitle.textContent = [cells.split, ...endings, returnText].filter(Boolean).join(" · ");
  }

  #scheduleHashUpdate() {
    clearTimeout(this.#hashTimer);
    const hash = `#episode=${this.episodeNumber}&step=${this.player.step}`;
    this.#hashTimer = setTimeout(() => history.replaceState(null, "", hash), HASH_UPDATE_DELAY);
  }
}
