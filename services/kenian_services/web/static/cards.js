// The cards of the form for a new job, built from the spec and the service's catalog.

import { h } from "./dom.js";
import { createSpecField } from "./fields.js";
import { formatSetting } from "./parsing.js";
import { getValue, isEqual, listArmSettings, removeSetting, setValue } from "./spec.js";
import { COLUMN_SETTINGS, getColumns } from "./uploads.js";

const [TEXT, INTEGER, BOOLEAN] = ["str", "int", "bool"].map((type) => ({ type }));
const METHODS = ["auto", "structured", "xtrace", "hutch++", "coloring", "hutchinson", "exact"];
const OPERATORS = ["hessian", "ggn", "fisher", "empirical_fisher"];

function createCard(title, fields, { moreFields = [], button, moreSummary } = {}) {
  return h(
    "section.card",
    { "aria-label": title },
    h("div.actions", {}, h("h4", {}, title), button),
    h("div.fields", {}, fields),
    moreFields.length > 0 && h("details", {}, h("summary", {}, "More settings", moreSummary), h("div.fields", {}, moreFields)),
  );
}

/** Create a field that selects a catalog entry. A change removes the previous entry's label and settings. */
function createEntryField(editor, label, path, entries, defaultName, { getSetting, removeEntrySetting }) {
  const selected = getValue(editor.spec, path) ?? defaultName;
  const entry = entries[selected];
  const names = Object.keys(entries).sort();
  const afterSet = () => {
    editor.removeUnlessTyped(path.replace(/\w+$/, "label"));
    editor.removeUnlessTyped("name");
    const newSettings = entries[getValue(editor.spec, path)]?.settings ?? {};
    for (const [name, setting] of Object.entries(entry?.settings ?? {})) {
      if (!(name in newSettings) || (name !== "lr" && isEqual(getSetting(name), setting.default))) removeEntrySetting(name);
    }
  };
  const options = { hint: entry?.description, isWide: true, selected, afterSet, rebuild: names.length > 0 };
  const field = createSpecField(editor, label, path, { ...TEXT, choices: names.length ? names : null }, options);
  return [field, Object.entries(entry?.settings ?? {})];
}

function createWorkloadCard(editor, title, path) {
  const [entryField, settings] = createEntryField(editor, "Workload", `${path}.name`, editor.catalog.workloads, undefined, {
    getSetting: (name) => getValue(editor.spec, `${path}.${name}`),
    removeEntrySetting: (name) => (editor.uploads.delete(`${path}.${name}`), setValue(editor.spec, `${path}.${name}`, undefined)),
  });
  const columns = settings.some(([name]) => name === "target") ? getColumns(editor, path) : {};
  const isMain = ([name, { required }]) => required || ["steps", "batch_size"].includes(name) || (name === "ignore" && columns.names);
  const createSettingField = ([name, setting]) => {
    const choices = (COLUMN_SETTINGS.includes(name) && columns.names) || setting.choices;
    const hint = name === "target" && columns.error;
    return createSpecField(editor, name, `${path}.${name}`, { ...setting, choices }, { hint, isWide: Boolean(hint), rebuild: name === "encoding" });
  };
  const moreFields = settings.filter((setting) => !isMain(setting)).map(createSettingField);
  return createCard(title, [entryField, ...settings.filter(isMain).map(createSettingField)], { moreFields });
}

/** Return `describe({params, search})` if it is the same on every workload. */
function describeArm(resolvedSpec, armPath, describe) {
  const texts = [...new Set(listArmSettings(resolvedSpec, armPath).map(describe))];
  return texts.length > 1 ? "differs by workload" : (texts[0] ?? "");
}

function describeTuning({ params, search }) {
  const names = Object.keys(search);
  const fixedRate = "lr" in params ? `lr is fixed at ${formatSetting(params.lr)}` : "";
  return [names.length ? `tunes ${names.join(", ")}` : "tunes nothing", fixedRate].filter(Boolean).join("; ");
}

function describeSetting(name, { params, search }) {
  if (name in search) return "tuned";
  if (name === "betas" && ["beta1", "beta2"].some((beta) => beta in search || params[beta] != null)) return "see beta1 and beta2";
  return params[name] === null ? "automatic" : formatSetting(params[name]);
}

function describeRates({ params, search: { lr } }) {
  if (!lr) return "lr" in params ? `not tuned: ${formatSetting(params.lr)}` : "no learning rate";
  return Array.isArray(lr) ? formatSetting(lr) : `${lr.low} to ${lr.high}`;
}

function createArmCard(editor, title, path, removeButton) {
  const [entryField, settings] = createEntryField(editor, "Optimizer", `${path}.optimizer`, editor.catalog.optimizers, "adamw", {
    getSetting: (name) => getValue(editor.spec, `${path}.params.${name}`),
    removeEntrySetting: (name) => (removeSetting(editor.spec, path, name), setValue(editor.spec, `${path}.sweep.${name}`, undefined)),
  });
  // An entered value replaces the setting's other forms, fixed or searched, and clears their fields.
  function createSettingField(label, section, name, setting, describe, hint) {
    const fieldPath = `${path}.${section}.${name}`;
    const afterSet = () => {
      removeSetting(editor.spec, path, name, { exceptPath: fieldPath });
      editor.clearField(`${path}.${section === "search" ? "params" : "search"}.${name}`);
    };
    const describeDefault = (resolvedSpec) => describeArm(resolvedSpec, path, describe);
    return createSpecField(editor, label, fieldPath, setting, { afterSet, hint, describeDefault });
  }
  const moreFields = settings.map(([name, setting]) => {
    return createSettingField(name, "params", name, setting, (armSettings) => describeSetting(name, armSettings));
  });
  moreFields.push(
    path !== "baseline" && createSpecField(editor, "Compare with", `${path}.against`, TEXT, { nullText: "the baseline", hint: "For an ablation: the full method's label." }),
    createSpecField(editor, "Sensitivity sweep", `${path}.sweep`, { type: "json" }, { describeDefault: () => "none", hint: 'Such as {"lr": [0.001, 0.01]}' }),
  );
  const tuningSummary = h("p.caption.tuning.wide");
  editor.onResolved((resolvedSpec) => {
    tuningSummary.textContent = resolvedSpec ? `Search: ${describeArm(resolvedSpec, path, describeTuning)}.` : "";
  });
  const fields = [
    entryField,
    createSettingField("Initial learning rates", "search", "lr", { type: "numbers" }, describeRates, "The search may go beyond them."),
    createSpecField(editor, "Label", `${path}.label`, TEXT),
    tuningSummary,
  ];
  const fixedNames = Object.keys(getValue(editor.spec, `${path}.params`) ?? {});
  return createCard(title, fields, { moreFields, button: removeButton, moreSummary: fixedNames.length > 0 && ` (fixed: ${fixedNames.join(", ")})` });
}

function createArmCards(editor) {
  editor.spec.candidates ??= [{ optimizer: "kenian" }];
  const candidates = Array.isArray(editor.spec.candidates) ? editor.spec.candidates : [];
  const createButton = (tag, label, newCandidates) => {
    const onclick = () => editor.set("candidates", newCandidates, { rebuild: true, afterSet: () => editor.removeUnlessTyped("name") });
    return h(tag, { type: "button", onclick }, label);
  };
  const cards = candidates.map((_, index) => {
    const removeButton = candidates.length > 1 && createButton("button.quiet", "Remove", candidates.toSpliced(index, 1));
    return createArmCard(editor, removeButton ? `Candidate ${index + 1}` : "Candidate", `candidates.${index}`, removeButton);
  });
  const addButton = createButton("button", "Add a candidate", [...candidates, { optimizer: "kenian" }]);
  return [createArmCard(editor, "Baseline", "baseline"), ...cards, h("div", {}, addButton)];
}

// Each field is [label, path, setting, options].
const JOB_FIELDS = [
  ["Reuse cached runs", "cache", BOOLEAN],
  ["Priority", "priority", INTEGER],
  ["Time limit (seconds)", "time_limit", INTEGER],
  ["Workers per run", "workers_per_trial", INTEGER],
];
const BENCHMARK_FIELDS = [
  ["Seeds", "seeds", { type: "seeds" }, { nullText: "as many as needed" }],
  ["Budget (runs)", "budget.runs", INTEGER, { nullText: "no limit", hint: "The job plans within it." }],
  ["Budget (worker hours)", "budget.worker_hours", { type: "float" }, { nullText: "no limit" }],
  ["Metric", "metric", TEXT, { hint: "loss, accuracy, or one that the workload defines." }],
  ["Checkpoint to test", "checkpoint", { choices: ["final", "best"] }, { hint: "best: by validation." }],
];
const MORE_BENCHMARK_FIELDS = [
  ["Tuning runs per search", "tuning.trials", INTEGER, { nullText: "automatic" }],
  ["One search for all seeds", "tuning.shared", BOOLEAN, { nullText: "automatic", hint: "Automatic: one search, then one per seed if that leaves it undecided." }],
  ["Train for equal", "equal", { choices: ["steps", "cost"] }, { hint: "cost: training time." }],
  ["Measure the speed-up", "speedup", BOOLEAN, { hint: "Also trains the baseline for other step counts." }],
  ["Track sharpness", "track_curvature", BOOLEAN, { hint: "The top Hessian eigenvalue during training." }],
  ["Save weights", "save_weights", BOOLEAN],
];
const TRACE_FIELDS = [
  ["Matrix", "operator", { choices: OPERATORS }],
  ["Estimator", "method", { choices: METHODS }],
  ["Budget", "budget", INTEGER, { hint: "In Hessian-vector products." }],
  ["Data samples", "samples", INTEGER],
  ["Checkpoints", "checkpoints", INTEGER, { hint: "Points of training at which to measure." }],
  ["Seed", "seed", INTEGER],
  ["Largest eigenvalues", "eigenvalues", INTEGER, { hint: "How many to compute." }],
  ["Spectral density", "density", BOOLEAN],
  ["Diagonal", "diagonal", BOOLEAN],
  ["Estimators to compare", "compare", { type: "methods" }, { isWide: true, hint: "Such as hutchinson, xtrace" }],
];
const MORE_TRACE_FIELDS = [
  ["Relative precision", "rtol", { type: "float" }],
  ["Memory limit (GB)", "memory_gb", { type: "float" }, { nullText: "automatic" }],
  ["Seeds per estimator", "compare_seeds", INTEGER],
  ["Weights (safetensors)", "weights", { type: "artifact" }],
];

export function createCards(editor) {
  const createFields = (fields) => fields.map((field) => createSpecField(editor, ...field));
  const nameField = ["Name", "name", TEXT, { describeDefault: () => editor.plan?.name ?? "" }];
  const workloadCards = Array.isArray(editor.spec.workloads)
    ? editor.spec.workloads.map((_, index) => createWorkloadCard(editor, `Data and model ${index + 1}`, `workloads.${index}`))
    : [createWorkloadCard(editor, "Data and model", "workload")];
  if (editor.spec.kind === "trace") {
    const jobCard = createCard("Job", createFields([nameField]), { moreFields: createFields(JOB_FIELDS) });
    return [jobCard, ...workloadCards, createCard("Curvature", createFields(TRACE_FIELDS), { moreFields: createFields(MORE_TRACE_FIELDS) })];
  }
  const moreFields = createFields([...MORE_BENCHMARK_FIELDS, ...JOB_FIELDS]);
  return [createCard("Job", createFields([nameField, ...BENCHMARK_FIELDS]), { moreFields }), ...workloadCards, ...createArmCards(editor)];
}
