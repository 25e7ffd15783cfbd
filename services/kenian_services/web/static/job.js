// One job: its progress while it runs, and then its result or its error.

import { ApiError, downloadFile, fetchJson, fetchText, readEvents, sendRequest, sleep } from "./api.js";
import { createActionButton, createBadge, createHeading, h, patchChildren, reloadView, setChildren, showConnectionError, showDialog, showError } from "./dom.js";
import { createProgressParts } from "./progress.js";
import { formatElapsed, formatSubmitted, isActive } from "./status.js";
import { createTrialSection } from "./trials.js";
import { replaceHash } from "./view-state.js";

async function deleteJob(job, signal) {
  const body = h("p", {}, "This deletes job ", h("code", {}, job.id), " with its result, its trials, and the uploads that no other job uses.");
  const dialog = { title: `Delete “${job.name}”?`, body, acceptLabel: "Delete", cancelLabel: "Keep it", isDestructive: true, signal };
  if (!(await showDialog(dialog))) return;
  await sendRequest(`jobs/${job.id}`, { method: "DELETE" });
  if (!signal.aborted) location.hash = "#/";
}

function createJobHeading(job, hasResult, signal) {
  const [route, fileStem] = [`jobs/${job.id}`, `kenian-report-${job.id}`];
  const elapsed = !isActive(job) && formatElapsed(job) && `took ${formatElapsed(job)}`;
  const details = ["", formatSubmitted(job), ...[elapsed, ...Object.values(job.spec.file_names ?? {})].filter(Boolean)].join(" · ");
  const hasDashboard = /^https?:\/\//.test(job.dashboard_url ?? "");
  const canResume = job.status === "failed" || job.status === "cancelled";
  const heading = createHeading(
    job.name,
    [createBadge(job.status), `${job.kind} `, h("code", {}, job.id), details],
    hasDashboard && h("a.button", { href: job.dashboard_url, target: "_blank", rel: "noreferrer" }, "Ray dashboard"),
    hasResult && createActionButton("button", "Report", () => downloadFile(`${route}/report`, `${fileStem}.html`)),
    hasResult && createActionButton("button", "All files", () => downloadFile(`${route}/report.zip`, `${fileStem}.zip`)),
    canResume && createActionButton("button.primary", "Resume", () => sendRequest(`${route}/resume`, { method: "POST" }).then(reloadView)),
    job.kind === "benchmark" && !isActive(job) && createActionButton("button", "Extend", async () => (await import("./extend.js")).extendJob(job, signal)),
    h("a.button", { href: `#/new?from=${job.id}` }, "Edit a copy"),
    isActive(job)
      ? createActionButton("button.danger", "Cancel", () => sendRequest(`${route}/cancel`, { method: "POST" }))
      : createActionButton("button.danger", "Delete", () => deleteJob(job, signal)),
  );
  if (hasDashboard) {
    const [file, home, variable] = ["ray-token", "~/.kenian", "RAY_AUTH_TOKEN"].map((text) => h("code", {}, text));
    heading.append(h("p.caption.wide", {}, "Ray's dashboard needs its own token: the file ", file, " in Kenian's home (by default ", home, "), or a cluster's ", variable, "."));
  }
  return heading;
}

/** Update `job` from its event stream until it ends. A dropped stream is opened again. */
async function watchJob(job, signal, onUpdate) {
  while (isActive(job) && !signal.aborted) {
    try {
      for await (const update of readEvents(`jobs/${job.id}/events`, signal)) {
        showConnectionError(null);
        // Events omit the dashboard's URL, the cost and the traceback, which change only with the status or stage.
        const isNewStage = update.status !== job.status || update.progress.stage !== job.progress.stage;
        Object.assign(job, isNewStage && (await fetchJson(`jobs/${job.id}`, { signal })), update, { receivedAt: performance.now() });
        onUpdate();
      }
    } catch (error) {
      if (signal.aborted || (error instanceof ApiError && error.status < 500)) throw error;
      showConnectionError(error);
    }
    if (isActive(job)) await sleep(1);
  }
}

async function loadFigure(figure, jobId, signal) {
  const route = `jobs/${jobId}/report/${figure.dataset.figure}`;
  const createSaveButton = (format) => createActionButton("button.quiet", format.toUpperCase(), () => downloadFile(`${route}.${format}`, `${figure.dataset.file}.${format}`));
  figure.append(h("div.downloads", {}, createSaveButton("svg"), createSaveButton("pdf")));
  const svg = await fetchText(`${route}.svg`, { signal });
  figure.querySelector("svg").replaceWith(new DOMParser().parseFromString(svg, "image/svg+xml").documentElement);
}

async function showResult(container, jobId, comparison, signal, onShown) {
  // The service escapes all users' text in this fragment, and the page's policy runs no script in it.
  container.innerHTML = await fetchText(`jobs/${jobId}/page`, { query: { comparison }, signal });
  onShown();
  const focusSelectedTab = () => container.querySelector("[aria-pressed=true]").focus({ preventScroll: true });
  for (const tab of container.querySelectorAll("[data-comparison]")) {
    tab.addEventListener("click", () => {
      replaceHash(`#/jobs/${jobId}?comparison=${tab.dataset.comparison}`);
      showResult(container, jobId, tab.dataset.comparison, signal, focusSelectedTab).catch(showError);
    });
  }
  await Promise.all([...container.querySelectorAll("[data-figure]")].map((figure) => loadFigure(figure, jobId, signal)));
}

export async function showJob({ view, query, signal, restoreScroll }, id) {
  let job;
  try {
    job = { ...(await fetchJson(`jobs/${id}`, { signal })), receivedAt: performance.now() };
  } catch (error) {
    if (error.status !== 404) throw error;
    const link = h("a.button", { href: "#/" }, "All jobs");
    setChildren(view, h("div.card.empty", {}, h("h2", {}, "There is no such job"), h("p", {}, "It may have been deleted."), link));
    return;
  }
  const [heading, progress, result] = [h("div"), h("div"), h("div")];
  const spec = h("details", { hidden: job.status === "succeeded" }, h("summary", {}, "The spec with all defaults"), h("pre", {}, JSON.stringify(job.spec, null, 2)));
  setChildren(view, heading, progress, result, h("div.card.collapsed.inspection", {}, createTrialSection(job, signal), spec));
  let hasResult = job.status === "succeeded";
  let headingKey;

  function renderJob() {
    // The heading is rebuilt only when it changes, so that a button with a pending action stays.
    const key = JSON.stringify([job.status, job.dashboard_url, hasResult]);
    if (key !== headingKey) setChildren(heading, createJobHeading(job, hasResult, signal));
    headingKey = key;
    if (job.status === "succeeded") return;
    progress.className = `card verdict ${job.status}`;
    patchChildren(progress, createProgressParts(job));
  }

  function onResultShown() {
    hasResult = spec.hidden = true;
    if (job.status === "succeeded") progress.remove();
    renderJob();
    restoreScroll();
  }

  if (hasResult) progress.remove();
  renderJob();
  const timer = setInterval(renderJob, 1000);
  await watchJob(job, signal, renderJob).finally(() => clearInterval(timer));
  // A failed or cancelled job shows the comparisons that it finished; 409 means that there are none.
  await showResult(result, job.id, query.get("comparison"), signal, onResultShown).catch((error) => {
    if (error.status !== 409) throw error;
  });
}
