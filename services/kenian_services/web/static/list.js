// The job list, which polls for changes.

import { fetchJson, sleep } from "./api.js";
import { createActionButton, createBadge, createHeading, createSelect, h, patchChildren, setChildren, showConnectionError, showError } from "./dom.js";
import { describeStage, formatElapsed, formatSubmitted, formatTimeLeft, isActive } from "./status.js";
import { replaceHash } from "./view-state.js";

const PAGE_SIZE = 50;
const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled"];

const createFilter = (label, values) =>
  createSelect([["", `Any ${label.toLowerCase()}`], ...values.map((value) => [value, value[0].toUpperCase() + value.slice(1)])], { "aria-label": label });

function describeJob(job) {
  if (isActive(job)) return [describeStage(job), formatTimeLeft(job) && `${formatTimeLeft(job)} left`].filter(Boolean).join(" · ");
  if (job.status === "succeeded") return job.headline;
  return [job.headline && `Partial result: ${job.headline}`, job.error].filter(Boolean).join(" ") || "Cancelled.";
}

function createJobRow(job) {
  const progress = job.status === "running" && h("progress", { value: job.progress.fraction });
  const summary = h("div.summary", {}, h("strong", {}, job.name), h("p", {}, describeJob(job)), progress);
  const kind = [job.kind, formatElapsed(job)].filter(Boolean).join(" · ");
  const times = h("div.times.caption", {}, h("span", {}, formatSubmitted(job)), h("span", {}, kind));
  return h("li", {}, h("a", { href: `#/jobs/${job.id}` }, createBadge(job.status), summary, times));
}

function createEmptyState(isFiltered) {
  if (isFiltered) return h("div.card.empty", {}, h("h2", {}, "No job matches"), h("p", {}, "Try another name, status or kind."));
  return h(
    "div.card.empty",
    {},
    h("h2", {}, "No jobs yet"),
    h("p", {}, "Test whether an optimizer beats a tuned AdamW, or measure the curvature of a model's loss."),
    h("a.button.primary", { href: "#/new" }, "Start from an example"),
  );
}

export async function showList({ view, query, signal, state, restoreScroll }) {
  const controls = {
    name: h("input", { type: "search", placeholder: "Search by name, id or file", "aria-label": "Name", maxlength: 200 }),
    status: createFilter("Status", STATUSES),
    kind: createFilter("Kind", ["benchmark", "trace"]),
  };
  for (const [name, control] of Object.entries(controls)) control.value = query.get(name) ?? "";
  const getFilters = () => Object.entries(controls).map(([name, { value }]) => [name, value.trim()]).filter(([, value]) => value);
  const list = h("ul.card.jobs");
  const body = h("div");
  const moreButton = createActionButton("button.more", "Show more", () => ((state.pageCount += 1), refreshJobs()));
  let latestRequest = 0;
  state.pageCount ??= 1;

  /** Resolve to whether any listed job is active. */
  async function refreshJobs() {
    const request = ++latestRequest;
    const jobs = [];
    let cursor = null;
    for (let index = 0; index < state.pageCount && (index === 0 || cursor !== null); index++) {
      const page = await fetchJson("jobs", { query: { ...Object.fromEntries(getFilters()), limit: PAGE_SIZE, before: cursor }, signal });
      jobs.push(...page.jobs);
      cursor = page.next;
    }
    if (request !== latestRequest) return false;
    showConnectionError(null);
    patchChildren(list, jobs.map(createJobRow));
    moreButton.hidden = cursor === null;
    if (!jobs.length) patchChildren(body, [createEmptyState(getFilters().length > 0)]);
    else if (!list.isConnected) setChildren(body, list, moreButton);
    return jobs.some(isActive);
  }

  function applyFilters() {
    state.pageCount = 1;
    replaceHash(`#/?${new URLSearchParams(getFilters())}`);
    showError(null);
    refreshJobs().catch(showError);
  }

  setChildren(
    view,
    createHeading("Jobs", "Optimizer benchmarks and curvature measurements, newest first.", h("a.button.primary", { href: "#/new" }, "New job")),
    h("div.filters", { role: "search", oninput: applyFilters }, Object.values(controls)),
    body,
  );
  for (let isFirst = true; !signal.aborted; isFirst = false) {
    let hasActiveJobs = true;
    try {
      if (isFirst || !document.hidden) hasActiveJobs = await refreshJobs();
      if (isFirst) restoreScroll();
    } catch (error) {
      if (error.status === 401) throw error;
      showConnectionError(error);
    }
    await sleep(hasActiveJobs ? 1 : 4);
  }
}
