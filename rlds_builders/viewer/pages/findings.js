// Shows the findings of `check`: for the entire dataset, in the episode list, and for the open episode.

import { createButton, createElement, formatCount, replaceContent } from "../../inspection/report/elements.js";
import { pollJobResult } from "./requests.js";

// The values in a message refer to the finding's first episode, so the other episodes get a prefix that names it.
function groupFindingsByEpisode(findings) {
  const findingsByEpisode = new Map();
  for (const { severity, message, numbers, steps } of findings) {
    numbers.forEach((episode, index) => {
      const text = index && /\d/.test(message) ? `same as episode ${numbers[0]}: ${message}` : message;
      const earlierFindings = findingsByEpisode.get(episode) ?? [];
      findingsByEpisode.set(episode, [...earlierFindings, { severity, text, step: steps[index] }]);
    });
  }
  return findingsByEpisode;
}

export function createFindingsView(explorer) {
  const summary = createElement("summary", {}, "Checking…");
  const datasetNode = createElement("details", { class: "findings" }, summary);
  const episodeNode = createElement("div", { class: "findings" });

  function showFindings(findings) {
    const findingsByEpisode = groupFindingsByEpisode(findings);
    summary.textContent = `check has ${findings.length ? formatCount(findings.length, "finding") : "no findings"}`;
    datasetNode.append(...findings.map(({ severity, text }) => createElement("p", { class: severity }, text)));
    const formatCell = (entries) => entries.map(({ severity, text }) => `${severity}: ${text}`).join(" ");
    const cellByEpisode = new Map([...findingsByEpisode].map(([episode, entries]) => [episode, formatCell(entries)]));
    explorer.list.updateColumn("findings", cellByEpisode);
    const createLine = ({ severity, text, step }) => {
      const seekButton = step !== undefined && createButton({}, () => explorer.seekStep(step), `step ${step}`);
      return createElement("p", { class: severity }, seekButton, `${severity}: ${text}`);
    };
    const renderEpisodeFindings = () =>
      replaceContent(episodeNode, (findingsByEpisode.get(explorer.episodeNumber) ?? []).map(createLine));
    explorer.addEventListener("select", renderEpisodeFindings);
    renderEpisodeFindings();
  }
  const showError = (error) => (summary.textContent = `check failed: ${error.message}`);
  return { datasetNode, episodeNode, loadFindings: () => pollJobResult("findings").then(showFindings, showError) };
}
