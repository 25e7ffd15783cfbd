// Labeled form controls and their errors. A control's `data-path` is its field in the request.

import { h, setChildren } from "./dom.js";

let fieldCount = 0;

export function createField(label, control, { path, hint, isWide } = {}) {
  control.id = `field-${++fieldCount}`;
  control.setAttribute("aria-describedby", `${control.id}-error`);
  return h(
    isWide ? "div.field.wide" : "div.field",
    { "data-path": path },
    h("label", { for: control.id }, label),
    control,
    h("p.error", { id: `${control.id}-error`, role: "alert" }),
    hint && h("p.caption", {}, hint),
  );
}

/** Create a checkbox for each name. `onChange` receives the checked names. */
export function createCheckboxes(label, names, checkedNames, onChange) {
  const boxes = names.map((name) => h("input", { type: "checkbox", value: name, checked: checkedNames.includes(name) }));
  const oninput = () => onChange(boxes.filter((box) => box.checked).map((box) => box.value));
  const labels = boxes.map((box) => h("label", {}, box, box.value));
  return h("div.boxes", { role: "group", "aria-label": label, tabindex: -1, oninput }, labels);
}

export const findField = (container, path) => container.querySelector(`[data-path="${CSS.escape(path)}"]`);

const getPath = (element) => element?.closest("[data-path]")?.dataset.path;

/** Replace the fields in `container` with `build()`, keeping the focus and the open sections. */
export function rebuildFields(container, build) {
  const focused = container.contains(document.activeElement) && document.activeElement;
  const openPaths = [...container.querySelectorAll("details[open] [data-path]")].map(getPath);
  setChildren(container, build());
  for (const path of openPaths) findField(container, path)?.closest("details")?.setAttribute("open", "");
  const field = focused && getPath(focused) && findField(container, getPath(focused));
  if (!field) return;
  const checkbox = [...field.querySelectorAll("[type=checkbox]")].find(({ value }) => value === focused.value);
  const control = checkbox ?? field.querySelector("[id]");
  control.focus({ preventScroll: true });
  if (focused.type === "text" && control.type === "text") {
    control.value = focused.value;
    control.setSelectionRange(focused.selectionStart, focused.selectionEnd);
  }
}

/** Return a {field, message} error for each input whose text could not be parsed. */
export function getInputErrors(form) {
  const invalidInputs = [...form.querySelectorAll("input")].filter((input) => input.validity.customError);
  return invalidInputs.map((input) => ({ field: getPath(input), message: input.validationMessage }));
}

/** Show each error beside the field whose path is the longest prefix of the error's. */
export function showFieldErrors(form, errors, { focus = true } = {}) {
  const fields = [...form.querySelectorAll("[data-path]")];
  for (const field of fields) {
    field.querySelector(".error").textContent = "";
    field.querySelector("[id]").removeAttribute("aria-invalid");
  }
  fields.sort((a, b) => b.dataset.path.length - a.dataset.path.length);
  for (const { field: path, message } of errors) {
    const field = fields.find(({ dataset }) => !dataset.path || `${path}.`.startsWith(`${dataset.path}.`)) ?? fields.at(-1);
    const output = field.querySelector(".error");
    const text = !path || (field.dataset.path && path.startsWith(field.dataset.path)) ? message : `${path}: ${message}`;
    output.append(output.textContent ? `; ${text}` : text);
    field.querySelector("[id]").setAttribute("aria-invalid", "true");
    field.closest("details")?.setAttribute("open", "");
  }
  if (focus) form.querySelector("[aria-invalid]")?.focus();
}
