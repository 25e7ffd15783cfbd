// The card of a job that has not succeeded: its progress, its error, or its cancellation.

import { createFacts, createNotes, createRow, createTable, h } from "./dom.js";
import { describeStage, formatDuration, formatElapsed, formatTimeLeft, formatValue, isActive } from "./status.js";

function createArmTable({ progress: { arms }, spec }) {
  const rows = arms.map((arm) => createRow("td", [arm.workload, arm.label, arm.runs, formatValue(arm.best_value)], 2));
  const header = ["workload", "optimizer", "finished runs", `best validation ${spec.metric} so far`];
  return arms.length > 0 && createTable(header, h("tbody", {}, rows), 2);
}

export function createProgressParts(job) {
  if (job.status === "failed") {
    const traceback = job.traceback && h("details", {}, h("summary", {}, "Traceback"), h("pre", {}, job.traceback));
    return [h("h2", {}, "The job failed"), h("pre", {}, job.error), traceback];
  }
  const { fraction, trials_done: done, trials_total: total, seconds_left: secondsLeft, max_seconds_left: maxSecondsLeft } = job.progress;
  const upperBound = maxSecondsLeft > 1.1 * secondsLeft && `up to ${formatDuration(maxSecondsLeft)} if it stays undecided`;
  const facts = createFacts([
    ["Done", `${Math.floor(100 * fraction)}%`, "of the most that this job can take"],
    ["Runs", total ? `${done} of ${total}` : "none yet", total > 0 && "finished, of those planned so far"],
    ["Time so far", formatElapsed(job) || "not started"],
    isActive(job) && ["Time left", formatTimeLeft(job) || "not known yet", upperBound],
  ]);
  if (!isActive(job)) return [h("h2", {}, "The job was cancelled"), facts];
  return [
    h("h2", {}, describeStage(job)),
    h("progress", { value: fraction, "aria-label": "Progress" }),
    createNotes([job.cost?.summary, ...job.warnings].filter(Boolean)),
    facts,
    createArmTable(job),
  ];
}
