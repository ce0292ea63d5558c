// The Export button, and the status of the server's latest export.

import { createButton, createElement } from "../../inspection/report/elements.js";
import { requestJson, waitForNextPoll } from "./requests.js";

const OUTDATED_WARNING = "The marks have changed since this export started. Press Export to write the current ones.";

export function createExportView(outputPath, marksPanel) {
  const node = createButton({ class: "primary", title: `Writes ${outputPath}` }, startExport, "Export");
  const text = createElement("pre", {});
  const progressBar = createElement("progress", { "aria-label": "Export progress" });
  const warning = createElement("p", { class: "warning" }, OUTDATED_WARNING);
  const closeButton = createButton({ "aria-label": "Close the export status" }, closeStatus, "×");
  const children = [closeButton, warning, text, progressBar];
  const statusPanel = createElement("div", { class: "export", role: "status", hidden: "" }, children);
  let latestPoll;
  let isStarting = false;

  function closeStatus() {
    statusPanel.hidden = true;
    node.focus();
  }

  function showStatus({ state, text: message, progress, isOutdated }) {
    const isRunning = state === "running";
    const counts = progress?.total ? ` ${progress.description}: ${progress.completed} of ${progress.total} parts` : "";
    statusPanel.hidden = state === "idle";
    text.className = state === "failed" ? "error-message" : "";
    text.textContent = isRunning ? `Exporting to ${outputPath}…${counts}` : message;
    progressBar.hidden = !isRunning;
    closeButton.hidden = isRunning;
    warning.hidden = !isOutdated || state === "failed";
    if (counts) progressBar.value = progress.completed / progress.total;
    else progressBar.removeAttribute("value");
  }

  // Polls while the export runs. A later call supersedes this one, so that no outdated response is shown.
  async function pollStatus(method = "GET") {
    const poll = (latestPoll = Symbol());
    for (; poll === latestPoll; method = "GET") {
      const status = await requestJson("export", method).catch((error) => ({ state: "failed", text: error.message }));
      if (poll !== latestPoll) return;
      isStarting = false;
      showStatus(status);
      if (status.state !== "running") return;
      await waitForNextPoll();
    }
  }

  async function startExport() {
    latestPoll = null;
    isStarting = true;
    showStatus({ state: "running" });
    await marksPanel.pendingSaves;
    await pollStatus("POST");
  }

  marksPanel.addEventListener("change", () => statusPanel.hidden || isStarting || pollStatus());
  pollStatus();
  return { node, statusPanel };
}
