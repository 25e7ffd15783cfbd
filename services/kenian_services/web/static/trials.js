// A job's trials: a filtered, paged list, and one trial's settings, curve, output and traceback.

import { downloadFile, fetchJson, sleep } from "./api.js";
import { createCurveFigure } from "./curve.js";
import { createActionButton, createBadge, createNotes, createRow, createSelect, createTable, h, patchChildren, showConnectionError, showError } from "./dom.js";
import { formatSetting } from "./parsing.js";
import { formatValue, isActive } from "./status.js";

const PAGE_SIZE = 25;
const POLL_SECONDS = 2;
const STATUSES = ["queued", "running", "succeeded", "diverged", "stopped", "failed", "cancelled"];
const HEADER = ["trial", "status", "workload", "optimizer", "stage", "seed", "lr", "validation", "test"];
const LABEL_COUNT = 5;

function createTrialRow(trial, selectedId) {
  const button = h("button.quiet", { type: "button", "data-trial": trial.id, "aria-pressed": String(trial.id === selectedId) }, `#${trial.id}`);
  const rate = typeof trial.settings.lr === "number" ? trial.settings.lr.toExponential(2) : "-";
  const values = [trial.validation_value, trial.test_value].map(formatValue);
  return createRow("td", [button, createBadge(trial.status), trial.workload, trial.arm ?? "-", trial.stage, trial.seed ?? "-", rate, ...values], LABEL_COUNT);
}

function createTrialParts(trial) {
  const { outcome } = trial;
  const createText = (title, text) => text && h("div", {}, h("h4", {}, title), h("pre", { tabindex: 0 }, text));
  const settings = Object.entries({ steps: trial.steps, ...trial.settings }).filter(([, value]) => value != null);
  const notes = [
    trial.status === "stopped" && "Stopped early during tuning, because it could no longer become the best.",
    trial.cached && "Reused from another job.",
    trial.duplicate_of && `Equal to trial #${trial.duplicate_of}, whose result it shares.`,
    ...(outcome?.fallbacks ?? []),
  ];
  const title = [`Trial #${trial.id}`, trial.arm, trial.workload, trial.seed != null && `seed ${trial.seed}`].filter(Boolean).join(" · ");
  const saveWeights = () => downloadFile(`artifacts/${outcome.weights}/content`, `trial-${trial.id}.safetensors`);
  return [
    h("div.actions", {}, h("h4", {}, title), createBadge(trial.status), outcome?.weights && createActionButton("button", "Download the weights", saveWeights)),
    createNotes(notes.filter(Boolean)),
    createText("Settings", settings.map(([name, value]) => `${name} = ${formatSetting(value)}`).join("\n")),
    trial.kind === "training" && createCurveFigure(trial.curve ?? outcome?.curve),
    createText("Error", trial.error),
    createText("Traceback", trial.traceback),
    createText("Output", trial.output || "Nothing was printed."),
  ];
}

/** Return the collapsible trial list of `job`. It loads when opened, and polls while the job is active. */
export function createTrialSection(job, signal) {
  const labels = job.spec.kind === "benchmark" ? [job.spec.baseline, ...job.spec.candidates].map((arm) => arm.label) : [];
  const workloads = job.spec.workloads?.map(({ label }) => label) ?? [];
  const createFilter = (name, values) => createSelect([["", `Any ${name}`], ...values.map((value) => [value, value])], { "aria-label": `Trials by ${name}`, hidden: !values.length });
  const filters = { workload: createFilter("workload", workloads), arm: createFilter("optimizer", labels), status: createFilter("status", STATUSES) };
  const [rows, pageText, detail] = [h("tbody"), h("span.caption"), h("div.trial", { role: "region", "aria-label": "Trial" })];
  let cursors = [null];
  let nextCursor = null;
  let selectedId = null;
  let latestRequest = 0;

  async function refreshTrials() {
    const request = ++latestRequest;
    const query = { workload: filters.workload.value, arm: filters.arm.value, status: filters.status.value, after: cursors.at(-1), limit: PAGE_SIZE, details: false };
    const [page, trial] = await Promise.all([
      fetchJson(`jobs/${job.id}/trials`, { query, signal }),
      selectedId && fetchJson(`jobs/${job.id}/trials/${selectedId}`, { signal }),
    ]);
    if (request !== latestRequest) return;
    const offset = (cursors.length - 1) * PAGE_SIZE;
    nextCursor = page.next;
    previousButton.hidden = cursors.length === 1;
    nextButton.hidden = nextCursor === null;
    pageText.textContent = page.trials.length ? `${offset + 1} to ${offset + page.trials.length} of ${page.total}` : "No trial matches.";
    patchChildren(rows, page.trials.map((record) => createTrialRow(record, selectedId)));
    patchChildren(detail, trial ? createTrialParts(trial) : []);
  }

  async function selectTrial({ target }) {
    const button = target.closest("tr")?.querySelector("[data-trial]");
    if (!button) return;
    selectedId = Number(button.dataset.trial);
    await refreshTrials().catch(showError);
    rows.querySelector("[aria-pressed=true]")?.focus({ preventScroll: true });
    detail.scrollIntoView({ block: "nearest" });
  }

  async function pollTrials() {
    // One more refresh follows the job's end, for the trials that finished last.
    for (let wasActive = isActive(job); wasActive && !signal.aborted; ) {
      await sleep(POLL_SECONDS);
      wasActive = isActive(job);
      if (section.open) await refreshTrials().catch(showConnectionError);
    }
  }

  const previousButton = createActionButton("button", "Previous", () => (cursors.pop(), refreshTrials()));
  const nextButton = createActionButton("button", "Next", () => (cursors.push(nextCursor), refreshTrials()));
  const oninput = () => ((cursors = [null]), refreshTrials().catch(showError));
  rows.addEventListener("click", selectTrial);
  const section = h(
    "details.trials",
    { ontoggle: () => section.open && refreshTrials().catch(showError) },
    h("summary", {}, "Trials: each training run's settings, curve and output"),
    h("div.actions", { oninput }, Object.values(filters), pageText, previousButton, nextButton),
    createTable(HEADER, rows, LABEL_COUNT),
    detail,
  );
  pollTrials();
  return section;
}
