// The Compare view: a verdict for per-seed results that were produced elsewhere.

import { fetchJson, fetchText, toFieldErrors } from "./api.js";
import { createCheckboxes, createField, rebuildFields, showFieldErrors } from "./controls.js";
import { createHeading, createSelect, h, setChildren } from "./dom.js";

const EXAMPLE = "seed,adamw,kenian\n0,3.1605,3.0479\n1,3.1043,3.0781\n2,3.1412,3.0739\n";
const MAX_BYTES = 8 << 20;
const EMPTY_OUTLINE = { columns: [], metrics: [], arms: [], chosen: [] };
const DIRECTIONS = [["", "from the metric's name"], ["true", "lower"], ["false", "higher"]];
const DECIMAL_MARKS = [["", "detect"], ["false", "point"], ["true", "comma"]];
const UNFINISHED_POLICIES = [["", "ask"], ["diverged", "count as diverged"], ["skip", "skip their seeds"], ["keep", "use their last value"]];

/** Create the option fields, with the choices that the table's `outline` lists. */
function createOptionFields(options, outline, setOption) {
  function createOption(path, label, { choices, placeholder, hint }) {
    const control = choices ? createSelect(choices) : h("input", { placeholder, autocomplete: "off" });
    control.value = options[path] ?? "";
    control.addEventListener("input", () => setOption(path, choices ? control.value : control.value.trim()));
    return createField(label, control, { path, hint });
  }
  function createNameOption(path, label, names, placeholder) {
    const choices = [...new Set([...names, options[path]])].filter(Boolean).map((name) => [name, name]);
    return createOption(path, label, { choices: names.length > 0 && [["", placeholder], ...choices], placeholder });
  }
  const selectedArms = options.arms ?? outline.chosen;
  const boxes = createCheckboxes("Optimizers", outline.arms, selectedArms, (arms) => setOption("arms", arms));
  const mainFields = [
    createNameOption("metric", "Metric", outline.metrics, outline.metrics.length ? "detect" : "a name for the values"),
    createOption("lower_is_better", "Better is", { choices: DIRECTIONS }),
    outline.arms.length > 0 && createField("Optimizers", boxes, { path: "arms", isWide: true }),
    createNameOption("baseline", "Baseline", selectedArms, "the first optimizer"),
    createOption("margin", "Equivalence margin (%)", { placeholder: "1%", hint: "Smaller differences count as equal." }),
  ];
  const moreFields = [
    createNameOption("seed_column", "Seed column", outline.columns, "detect"),
    createNameOption("arm_column", "Optimizer column", outline.columns, "detect"),
    createNameOption("workload_column", "Workload column", outline.columns, "detect"),
    createOption("unfinished", "Unfinished runs", { choices: UNFINISHED_POLICIES }),
    createOption("decimal_comma", "Decimal mark", { choices: DECIMAL_MARKS }),
  ];
  return [h("div.fields", {}, mainFields), h("details", {}, h("summary", {}, "More settings"), h("div.fields", {}, moreFields))];
}

/** Return whether `text` differs from `previousText` in at most one row, with the same header. */
function isSameTable(text, previousText) {
  const [lines, previousLines] = [text, previousText].map((table) => table.split(/\r?\n/));
  const previousSet = new Set(previousLines);
  return lines[0] === previousLines[0] && lines.filter((line) => line && !previousSet.has(line)).length <= 1;
}

export async function showCompare({ view, signal, state, restoreScroll }) {
  Object.assign(state, { table: EXAMPLE, options: {}, outline: EMPTY_OUTLINE, ...state });
  const textarea = h("textarea", { rows: 16, spellcheck: "false" }, state.table);
  const fileInput = h("input", { type: "file", accept: ".csv,.tsv,.txt,.parquet,text/csv" });
  const hint = "One column per optimizer, or one row per run as W&B and MLflow export it. Write nan for a run that diverged.";
  const [optionFields, result, fileStatus] = [h("div"), h("div"), h("span", {}, state.fileStatus)];
  const submitButton = h("button.primary", {}, "Compare");
  const form = h(
    "form.columns",
    {},
    h("div.card", {}, createField("Per-seed results", textarea, { path: "", hint })),
    h("div.card.stack", {}, createField("Or open a file", fileInput, { hint: fileStatus }), optionFields, submitButton),
  );
  let inputController = new AbortController();
  let outlineTimer;
  let renderedKey;

  const postTable = (fetchAs, route, query) =>
    fetchAs(route, { method: "POST", body: state.bytes ?? state.table, query, signal: AbortSignal.any([signal, inputController.signal]) });

  function renderOptions() {
    // Rebuilding closes an open dropdown, so it happens only if the controls are out of date.
    const key = JSON.stringify([state.outline, state.options.arms, state.options.baseline, state.options.lower_is_better]);
    if (key !== renderedKey) rebuildFields(optionFields, () => createOptionFields(state.options, state.outline, setOption));
    renderedKey = key;
  }

  /** Apply `changes`, and discard the verdict, shown or pending, of the previous inputs. */
  function updateInputs(changes) {
    inputController.abort();
    inputController = new AbortController();
    Object.assign(state, changes, { comparison: null });
    fileStatus.textContent = state.fileStatus ?? "";
    setChildren(result);
    renderOptions();
    showFieldErrors(form, []);
    clearTimeout(outlineTimer);
    outlineTimer = setTimeout(loadOutline, 250);
  }

  /** Replace the table, and reset every option except the margin. */
  function replaceTable(table, { bytes = null, fileStatus = "" } = {}) {
    renderedKey = null;
    if (textarea.value !== table) textarea.value = table;
    updateInputs({ table, bytes, fileStatus, options: { margin: state.options.margin } });
  }

  function setOption(name, value) {
    const options = { ...state.options, [name]: value };
    if (name === "metric") delete options.lower_is_better;
    if (name === "arms" && !value.includes(options.baseline)) delete options.baseline;
    updateInputs({ options });
  }

  async function loadOutline() {
    clearTimeout(outlineTimer);
    const { margin, arms, ...query } = state.options;
    const outline = await postTable(fetchJson, "compare/outline", query).catch((error) => error.name !== "AbortError" && EMPTY_OUTLINE);
    if (!outline) return;
    const isMissing = (arm) => outline.arms.length > 0 && !outline.arms.includes(arm);
    if (arms?.some(isMissing)) delete state.options.arms;
    if (isMissing(query.baseline)) delete state.options.baseline;
    state.outline = outline;
    renderOptions();
  }

  async function loadVerdict(comparison = 1) {
    submitButton.disabled = true;
    try {
      await loadOutline();
      if (state.options.arms?.length < 2) throw { errors: [{ field: "arms", message: "Choose at least two." }] };
      const margin = state.options.margin && state.options.margin.replace(/\s*%?$/, "%");
      result.innerHTML = await postTable(fetchText, "compare/page", { ...state.options, margin, comparison });
      state.comparison = comparison;
      showFieldErrors(form, []);
    } catch (error) {
      if (error.name !== "AbortError") showFieldErrors(form, toFieldErrors(error));
    }
    submitButton.disabled = false;
  }

  /** Read `file` into memory: a browser cannot read it again after it has changed on disk. */
  async function openFile(file) {
    if (file.size > MAX_BYTES) throw new Error(`${file.name} is over the limit of 8 MiB.`);
    const content = await file.arrayBuffer();
    const text = new TextDecoder().decode(content);
    // Content that is not UTF-8 is sent as bytes, for the service to read or to reject.
    const isText = !/[\0\ufffd]/.test(text);
    replaceTable(isText ? text : "", { bytes: isText ? null : new Blob([content]), fileStatus: `${file.name}, as it was when you opened it.` });
    await loadVerdict();
  }

  textarea.addEventListener("input", () => {
    if (!state.bytes && isSameTable(textarea.value, state.table)) updateInputs({ table: textarea.value, fileStatus: "" });
    else replaceTable(textarea.value);
  });
  fileInput.addEventListener("change", () => {
    const [file] = fileInput.files;
    fileInput.value = ""; // so that the same file can be opened again
    if (!file) return;
    openFile(file).catch((error) => {
      replaceTable("");
      showFieldErrors(form, toFieldErrors(error));
    });
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    await loadVerdict();
    if (state.comparison) result.firstElementChild?.firstElementChild.scrollIntoView({ block: "nearest" });
  });
  result.addEventListener("click", ({ target }) => target.dataset.comparison && loadVerdict(target.dataset.comparison));
  renderOptions();
  setChildren(view, createHeading("Compare runs", "Paired-seed statistics for results from your own training runs. The service stores nothing."), form, result);
  await (state.comparison ? loadVerdict(state.comparison) : loadOutline());
  restoreScroll();
}
