// The New job view: a form and the spec's JSON, kept in sync, and the plan that the service resolves.

import { fetchJson, postJson, sleep, toFieldErrors } from "./api.js";
import { createCards } from "./cards.js";
import { createField, findField, getInputErrors, rebuildFields, showFieldErrors } from "./controls.js";
import { createActionButton, createHeading, createNotes, h, setChildren, showDialog, showError } from "./dom.js";
import { expandShortForms, getValue, removeDefaults, setValue } from "./spec.js";
import { getFileErrors, holdUploads } from "./uploads.js";
import { createRandomKey } from "./view-state.js";

const PLAN_DELAY_MILLISECONDS = 200;

/** Resolve to the job to copy, or to null if there is none or it has been deleted. */
async function fetchSourceJob(id, signal) {
  if (!id) return null;
  try {
    return await fetchJson(`jobs/${encodeURIComponent(id)}`, { signal });
  } catch (error) {
    if (error.status !== 404) throw error;
    showError(new Error("The job to copy has been deleted. The form shows an example instead."));
    return null;
  }
}

export async function showForm({ view, query, signal, state, restoreScroll }) {
  const [examples, sourceJob] = await Promise.all([
    fetch("static/examples.json", { signal }).then((response) => response.json()),
    fetchSourceJob(!state.spec && query.get("from"), signal),
  ]);
  const cards = h("div.stack");
  const textarea = h("textarea", { rows: 18, spellcheck: "false" });
  const planPanel = h("div.plan", { role: "status", "aria-label": "Plan" });
  const submitButton = h("button.primary", {}, "Submit");
  const hint = "The form and this JSON stay in sync. Any spec field can be written here.";
  const sidebar = h("div.card.stack.sticky", {}, createField("Spec", textarea, { path: "", hint }), planPanel, submitButton);
  const form = h("form.columns", { novalidate: true }, cards, sidebar);
  const tabs = h("nav.tabs", { "aria-label": "Examples" });
  let resolvedListeners = [];
  let planController = new AbortController();
  let planTimer;

  const editor = {
    spec: {},
    plan: null,
    catalog: { workloads: {}, optimizers: {} },
    uploads: new Map(),
    columns: new Map(),
    rebuild() {
      resolvedListeners = [];
      rebuildFields(cards, () => createCards(editor));
    },
    set(path, value, { afterSet, rebuild } = {}) {
      setValue(editor.spec, path, value);
      state.typedValues[path] = value;
      state.isEdited = true;
      afterSet?.();
      editor.plan = null;
      if (rebuild) editor.rebuild();
      saveText(JSON.stringify(editor.spec, null, 2));
    },
    /** Remove a name or label that came from a copied job or an example. */
    removeUnlessTyped(path) {
      if (getValue(editor.spec, path) !== state.typedValues[path]) setValue(editor.spec, path, undefined);
    },
    clearField(path) {
      const input = findField(cards, path)?.querySelector("input");
      input?.setCustomValidity("");
      if (input) input.value = "";
    },
    /** Call `listener` now and after each change, with the resolved spec, or undefined while there is none. */
    onResolved(listener) {
      resolvedListeners.push(listener);
      listener(editor.plan?.spec);
    },
  };

  function saveText(text) {
    if (textarea.value !== text) textarea.value = text;
    Object.assign(state, { spec: editor.spec, text });
    planController.abort();
    planController = new AbortController();
    planPanel.ariaBusy = "true";
    clearTimeout(planTimer);
    planTimer = setTimeout(loadPlan, PLAN_DELAY_MILLISECONDS);
  }

  /** Fetch and show the plan. With `timing`, a worker times a few training steps to estimate the hours. */
  async function loadPlan(timing = false) {
    try {
      const errors = [...getInputErrors(form), ...getFileErrors(editor, form)];
      if (errors.length) throw { errors };
      const plan = await postJson("plans", textarea.value, { query: { timing }, signal: AbortSignal.any([signal, planController.signal]) });
      const timingButton = plan.max_worker_hours == null && createActionButton("button", "Estimate the time", () => loadPlan(true));
      const timeoutNote = timing && timingButton ? ["No worker finished timing the training steps. Try again when one is free."] : [];
      setChildren(planPanel, h("h4", {}, "Plan"), h("p", {}, plan.summary), createNotes([...plan.warnings, ...timeoutNote]), timingButton);
      editor.plan = plan;
    } catch (error) {
      if (error.name === "AbortError") return;
      const messages = toFieldErrors(error).map(({ field, message }) => (field ? `${field}: ${message}` : message));
      setChildren(planPanel, h("h4", {}, "No plan yet"), createNotes(messages));
      editor.plan = null;
    }
    planPanel.ariaBusy = "false";
    for (const listener of resolvedListeners) listener(editor.plan?.spec);
  }

  function loadSpec(spec, text = JSON.stringify(spec, null, 2)) {
    Object.assign(editor, { spec: structuredClone(spec), plan: null });
    editor.uploads.clear();
    setChildren(cards);
    editor.rebuild();
    saveText(text);
    for (const tab of tabs.children) tab.ariaPressed = tab.textContent === state.example;
    showFieldErrors(form, []);
  }

  async function loadExample(title) {
    const body = h("p", {}, `The example “${title}” would replace what is in the form.`);
    const dialog = { title: "Discard your changes?", body, acceptLabel: "Discard", cancelLabel: "Keep editing", isDestructive: true, signal };
    if (state.isEdited && !(await showDialog(dialog))) return;
    Object.assign(state, { example: title, sourceName: null, isEdited: false, typedValues: {} });
    loadSpec(examples[title]);
    renderHeading();
  }

  function renderHeading() {
    const subtitle = state.sourceName ? `A copy of “${state.sourceName}”.` : "Start from an example, and change what you need.";
    view.firstChild.replaceWith(createHeading("New job", `${subtitle} Gray values are what the service will use for an empty field.`));
  }

  textarea.addEventListener("input", () => {
    state.isEdited = true;
    try {
      const spec = JSON.parse(textarea.value);
      if (spec?.constructor !== Object) throw new Error("A spec is a JSON object.");
      if (spec.name !== editor.spec.name) state.typedValues.name = spec.name;
      Object.assign(editor, { spec: expandShortForms(spec), plan: null });
      for (const path of editor.uploads.keys()) if (getValue(spec, path)) editor.uploads.delete(path);
      showFieldErrors(form, []);
      editor.rebuild();
    } catch (error) {
      showFieldErrors(form, toFieldErrors(error), { focus: false });
    }
    saveText(textarea.value);
  });

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    submitButton.disabled = true;
    showError(null);
    try {
      await Promise.all([...editor.uploads.values()].map(({ done }) => done));
      const errors = [...getInputErrors(form), ...getFileErrors(editor, form)];
      if (errors.length) throw { errors };
      // Until a response arrives, the same text is sent with the same key, so retries create one job.
      if (state.submission?.text !== textarea.value) state.submission = { text: textarea.value, key: createRandomKey() };
      const job = await postJson("jobs", textarea.value, { headers: { "Idempotency-Key": state.submission.key } });
      state.submission = null;
      if (!signal.aborted) location.hash = `#/jobs/${job.id}`;
    } catch (error) {
      showFieldErrors(form, toFieldErrors(error));
    }
    submitButton.disabled = false;
  });

  // A service whose workers are still starting has no catalog yet; the form works without one.
  const catalogLoaded = fetchJson("catalog", { signal }).then((catalog) => {
    editor.catalog = catalog;
    if (!form.isConnected) return;
    editor.rebuild();
    saveText(textarea.value);
  });
  await Promise.race([catalogLoaded.catch(showError), sleep(sourceJob && !sourceJob.submitted_spec ? 30 : 0.5)]);
  state.typedValues ??= {};
  if (sourceJob) {
    Object.assign(state, { spec: sourceJob.submitted_spec ?? removeDefaults(sourceJob.spec, editor.catalog), sourceName: sourceJob.name, isEdited: true });
  } else if (!state.spec) [[state.example, state.spec]] = Object.entries(examples);
  await holdUploads(state.spec);
  setChildren(tabs, Object.keys(examples).map((title) => h("button", { type: "button", onclick: () => loadExample(title) }, title)));
  loadSpec(state.spec, state.text);
  setChildren(view, h("div"), tabs, form);
  renderHeading();
  restoreScroll();
}
