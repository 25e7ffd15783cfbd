// A job's status and times as text.

export const isActive = (job) => job.status === "queued" || job.status === "running";

const STAGES = {
  queued: "Waiting for a worker",
  loading: "Loading the data and the model",
  timing: "Timing a training step",
  checking: "Checking that each optimizer runs",
  tuning: "Tuning hyperparameters",
  evaluating: "Training on the paired seeds",
  retuning: "Tuning for each seed, to settle undecided comparisons",
  speedup: "Training the baseline for other step counts",
  sweeping: "Running the sensitivity sweeps",
  tracing: "Training and measuring curvature",
};

export const describeStage = ({ progress }) => STAGES[progress.stage] ?? progress.stage;

export function formatDuration(seconds) {
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** Format the running time, summed over resumes. It advances from `receivedAt` while the job runs. */
export function formatElapsed({ status, duration_seconds: seconds, receivedAt }) {
  if (seconds == null) return "";
  if (status !== "running") return seconds < 10 ? `${seconds.toFixed(1)} s` : formatDuration(seconds);
  return formatDuration(seconds + (receivedAt ? (performance.now() - receivedAt) / 1000 : 0));
}

export const formatTimeLeft = ({ progress }) => (progress.seconds_left == null ? "" : `about ${formatDuration(progress.seconds_left)}`);

const DATE_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const formatSubmitted = (job) => DATE_FORMAT.format(new Date(job.created_at)).replaceAll(" ", "\u00a0");

/** Format a metric's value with four significant digits. */
export const formatValue = (value) => (value == null ? "-" : value.toPrecision(4));
