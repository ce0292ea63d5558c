// The entry point of `view`.

import { createButton, createCounter, createElement, createMutedText } from "../../inspection/report/elements.js";
import { formatNumber, isTyping, replaceContent } from "../../inspection/report/elements.js";
import { EpisodeExplorer } from "../../inspection/report/explorer.js";
import { orderColumns } from "../../inspection/report/list.js";
import { createDistributionsCard, createSchemaRow, createSummaryRow } from "../../inspection/report/overview.js";
import { createExportView } from "./export.js";
import { createFindingsView } from "./findings.js";
import { formatMarksCell, MarksPanel, parseMarks } from "./marks.js";
import { pollJobResult, requestJson, sendRequest } from "./requests.js";

const SHORTCUT_HELP = {
  Space: "play",
  "← →": "step",
  "N P": "next, previous episode",
  K: "keep",
  X: "reject",
  T: "tag episode",
  S: "tag step",
  "/": "search",
};
const LEADING_COLUMNS = ["episode", "length", "return", "marks", "findings", "instruction"];

async function loadEpisode(episode) {
  const getFrame = (cameraIndex, step) => ({ url: `episodes/${episode}/cameras/${cameraIndex}/${step}`, step });
  const findLoadError = (url) => sendRequest(url).then(() => null, (error) => error.message);
  return { ...(await requestJson(`episodes/${episode}`)), getFrame, findLoadError };
}

function buildColumns({ columns, checks }, marks) {
  const episodes = columns[0].cells;
  const extraColumns = [{ name: "marks", cells: episodes.map((episode) => formatMarksCell(marks.get(episode) ?? {})) }];
  if (checks) extraColumns.push({ name: "findings", cells: episodes.map(() => "") });
  return orderColumns([...extraColumns, ...columns], LEADING_COLUMNS);
}

// The statistics require reading the data, so they are requested only once the overview is shown.
function createOverview(dataset) {
  const statistics = createElement("div", { class: "stack" });
  let isRequested = false;
  async function loadStatistics() {
    if (isRequested) return;
    isRequested = true;
    replaceContent(statistics, createMutedText("Computing the distributions…"));
    try {
      const statisticsJson = await pollJobResult("statistics");
      const summaryRow = createSummaryRow(statisticsJson, dataset.columns);
      replaceContent(statistics, summaryRow, createDistributionsCard(statisticsJson));
    } catch (error) {
      isRequested = false;
      const message = `The distributions were not computed. ${error.message}`;
      replaceContent(statistics, createElement("p", { class: "error-message" }, message));
    }
  }
  return { node: createElement("div", { class: "stack" }, statistics, createSchemaRow(dataset)), loadStatistics };
}

// Each of `tabs` has a `label`, a `node` and optionally `onShow`. The first is shown.
function createTabBar(tabs) {
  function showTab(selectedTab) {
    tabs.forEach((tab, index) => {
      tab.node.hidden = tab !== selectedTab;
      buttons[index].ariaPressed = tab === selectedTab;
    });
    selectedTab.onShow?.();
  }
  const buttons = tabs.map((tab) => createButton({}, () => showTab(tab), tab.label));
  showTab(tabs[0]);
  return createElement("nav", { class: "choices" }, buttons);
}

async function showDataset(main, dataset) {
  const marks = parseMarks(dataset.marks);
  const explorer = new EpisodeExplorer({ columns: buildColumns(dataset, marks), loadEpisode });
  const [marksPanel, findings] = [new MarksPanel(explorer, marks), createFindingsView(explorer)];
  const exportView = createExportView(dataset.out, marksPanel);
  explorer.panel.append(...marksPanel.nodes, findings.episodeNode);

  const counters = createElement("div", { class: "counts" });
  function updateCounters() {
    const countVerdicts = (verdict) => [...marks.values()].filter((entry) => entry.verdict === verdict).length;
    const counts = {
      episodes: dataset.columns[0].cells.length,
      steps: dataset.steps,
      kept: countVerdicts("keep"),
      rejected: countVerdicts("reject"),
    };
    replaceContent(counters, Object.entries(counts).map(([unit, count]) => createCounter(formatNumber(count), unit)));
  }
  updateCounters();
  marksPanel.addEventListener("change", ({ detail: episodes }) => {
    const cellByEpisode = new Map(episodes.map((episode) => [episode, formatMarksCell(marks.get(episode))]));
    explorer.list.updateColumn("marks", cellByEpisode);
    updateCounters();
  });
  document.addEventListener("keydown", (event) => event.key === "Escape" && isTyping(event) && event.target.blur());

  document.title = dataset.name;
  const createKeyHint = ([key, action]) => createElement("span", {}, createElement("kbd", {}, key), action);
  const keys = Object.entries(SHORTCUT_HELP).map(createKeyHint);
  const episodesTab = createElement(
    "div",
    { class: "stack" },
    createElement("section", { class: "card" }, explorer.node),
    createElement("p", { class: "keys muted" }, keys),
  );
  const overview = createOverview(dataset);
  const tabBar = createTabBar([
    { label: "Episodes", node: episodesTab },
    { label: "Overview", node: overview.node, onShow: () => (explorer.player.pause(), overview.loadStatistics()) },
  ]);
  replaceContent(
    main,
    createElement("header", {}, createElement("h1", {}, dataset.name), tabBar, counters, exportView.node),
    exportView.statusPanel,
    dataset.checks && findings.datasetNode,
    episodesTab,
    overview.node,
    createMutedText([...dataset.notes, `Marks are saved in ${dataset.marksFile}.`].join(" ")),
  );
  await explorer.initNavigation(document);
  if (dataset.checks) await findings.loadFindings();
}

const main = document.querySelector("main");
requestJson("dataset").then(
  (dataset) => showDataset(main, dataset),
  (error) => replaceContent(main, createElement("p", { class: "error-message" }, error.message)),
);
