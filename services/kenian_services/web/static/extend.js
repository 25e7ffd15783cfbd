// The dialog that extends a benchmark with more seeds, another candidate or a larger budget.

import { fetchJson, postJson, toFieldErrors } from "./api.js";
import { createField, showFieldErrors } from "./controls.js";
import { createSelect, h, showDialog } from "./dom.js";
import { formatSetting, parseSetting } from "./parsing.js";
import { setValue } from "./spec.js";

/** Ask what to add to `job`, submit the extended job, and open its page. */
export async function extendJob(job, signal) {
  const { optimizers } = await fetchJson("catalog", { signal });
  const { seeds, budget } = job.spec;
  const candidateSelect = createSelect([["", "none"], ...Object.keys(optimizers).sort().map((name) => [name, name])]);
  const inputs = [
    ["Seeds in total", "seeds", "seeds", seeds ?? "as many as needed"],
    ["Budget in total (runs)", "budget.runs", "int", budget?.runs ?? "no limit"],
    ["Budget in total (worker hours)", "budget.worker_hours", "float", budget?.worker_hours ?? "no limit"],
  ].map(([label, path, type, value]) => ({ label, path, type, input: h("input", { placeholder: formatSetting(value), autocomplete: "off" }) }));

  function buildExtension() {
    const extension = candidateSelect.value ? { candidates: [{ optimizer: candidateSelect.value }] } : {};
    for (const { path, type, input } of inputs.filter(({ input }) => input.value.trim())) {
      try {
        setValue(extension, path, parseSetting(input.value.trim(), type));
      } catch ({ message }) {
        throw { errors: [{ field: path, message }] };
      }
    }
    if (extension.budget) extension.budget = { ...budget, ...extension.budget };
    return extension;
  }

  async function submitExtension(form) {
    try {
      const { id } = await postJson(`jobs/${job.id}/extend`, JSON.stringify(buildExtension()));
      if (!signal.aborted) location.hash = `#/jobs/${id}`;
      return true;
    } catch (error) {
      showFieldErrors(form, toFieldErrors(error));
      return false;
    }
  }

  const fields = [
    ...inputs.map(({ label, path, input }) => createField(label, input, { path })),
    createField("Add a candidate", candidateSelect, { path: "candidates" }),
  ];
  const body = h("div.stack", {}, h("p", {}, "This creates a new job, which reuses the finished runs of this one."), fields);
  await showDialog({ title: `Extend “${job.name}”`, body, acceptLabel: "Extend", cancelLabel: "Close", signal, validate: submitExtension });
}
