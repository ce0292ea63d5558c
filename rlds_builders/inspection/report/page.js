// The entry point of the static report.

import { createButton, createCard, createCounter, createElement, createMutedText, formatNumber } from "./elements.js";
import { populateElement } from "./elements.js";
import { EpisodeExplorer } from "./explorer.js";
import { orderColumns } from "./list.js";
import { createDistributionsCard, createSchemaRow, createSummaryRow } from "./overview.js";

const LEADING_COLUMNS = ["episode", "length", "return", "instruction"];

function createHeader(report) {
  return createElement(
    "header",
    {},
    createElement("h1", {}, report.name),
    createCounter(
      formatNumber(report.episodes),
      (report.episodes === 1 ? "episode" : "episodes") + (report.isPart ? ", a selection" : ""),
    ),
    createCounter(formatNumber(report.steps), "steps"),
    report.format && createCounter(report.size, `of ${report.format}`),
  );
}

function createEpisodesCard({ columns, shown: excerpts, episodes: episodeCount, returns }) {
  const excerptsByNumber = new Map(excerpts.map((episode) => [episode.number, episode]));
  function loadEpisode(episodeNumber) {
    const { filmed: frameSteps, frames } = excerptsByNumber.get(episodeNumber);
    const getFrame = (cameraIndex, step) => {
      const index = frameSteps.findLastIndex((frameStep) => frameStep <= step);
      return { url: frames[cameraIndex][index], step: frameSteps[index] };
    };
    return { ...excerptsByNumber.get(episodeNumber), getFrame };
  }
  const canOpen = (episode) => excerptsByNumber.has(episode);
  const explorer = new EpisodeExplorer({ columns: orderColumns(columns, LEADING_COLUMNS), loadEpisode, canOpen });
  const episodeButtons = excerpts.map(({ number }) =>
    createButton({}, () => explorer.openEpisode(number), `${number}`),
  );
  explorer.addEventListener("select", () => {
    episodeButtons.forEach((button, index) => {
      button.setAttribute("aria-pressed", excerpts[index].number === explorer.episodeNumber);
    });
  });
  const orderLabel = returns ? "From the highest return to the lowest:" : "Evenly spaced over the dataset:";
  explorer.panel.append(createElement("div", { class: "choices" }, createMutedText(orderLabel), episodeButtons));
  explorer.initNavigation(explorer.node, excerpts[0].number);
  const caption = `${excerpts.length} of them can be played here. To play the others, use the view command.`;
  return createCard("Episodes", excerpts.length < episodeCount ? caption : "", explorer.node);
}

function createReport(report) {
  return [
    createHeader(report),
    report.notes.length && createElement("p", { class: "muted" }, report.notes.join(" ")),
    createSummaryRow(report, report.columns),
    report.shown.length && createEpisodesCard(report),
    createDistributionsCard(report),
    createSchemaRow(report),
  ];
}

const report = JSON.parse(document.getElementById("data").textContent);
document.title = report.name;
populateElement(document.querySelector("main"), {}, createReport(report));
