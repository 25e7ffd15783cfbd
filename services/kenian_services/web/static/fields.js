// Form fields that each edit one path of a spec. Gray defaults come from the service's resolved spec.

import { createCheckboxes, createField } from "./controls.js";
import { createSelect, h } from "./dom.js";
import { formatSetting, parseSetting } from "./parsing.js";
import { getValue } from "./spec.js";
import { createFileField } from "./uploads.js";

function createChoiceControl(value, choices, onChange, { hasDefaultOption }) {
  const values = [...new Set([...(hasDefaultOption || value === undefined ? [undefined] : []), ...choices, ...(value === undefined ? [] : [value])])];
  const control = createSelect(values.map((choice) => [formatSetting(choice), formatSetting(choice)]));
  control.selectedIndex = values.indexOf(value);
  control.addEventListener("change", () => onChange(values[control.selectedIndex]));
  return control;
}

function createTextControl(text, type, onChange) {
  const control = h("input", { value: text, spellcheck: "false", autocomplete: "off" });
  // Text that cannot be parsed enters the spec as a string, so the service rejects it too.
  function parseInput() {
    const input = control.value.trim();
    control.setCustomValidity("");
    try {
      return input ? parseSetting(input, type) : undefined;
    } catch (error) {
      control.setCustomValidity(error.message);
      return input;
    }
  }
  parseInput();
  control.addEventListener("input", () => onChange(parseInput()));
  return control;
}

/**
 * Create the field for `path`. `setting` has the form of a catalog entry.
 *
 * Options: `nullText` describes a default of null. `describeDefault(resolvedSpec)` replaces the
 * lookup of `path`. `selected` is shown in place of a "default" option. Others go to `editor.set`.
 */
export function createSpecField(editor, label, path, setting = {}, options = {}) {
  if (setting.type === "artifact") return createFileField(editor, label, path, setting);
  const { hint, isWide, nullText = "none", describeDefault, selected, ...setOptions } = options;
  const value = getValue(editor.spec, path);
  const choices = setting.type === "bool" ? [true, false] : setting.choices;
  const onChange = (newValue) => editor.set(path, newValue, setOptions);
  if (choices && setting.type === "strings") {
    const checkedNames = [value ?? []].flat();
    const boxes = createCheckboxes(label, [...new Set([...choices, ...checkedNames])], checkedNames, (names) => onChange(names.length ? names : undefined));
    return createField(label, boxes, { path, hint, isWide: true });
  }
  const hasDefaultOption = !("selected" in options);
  const isUnset = value === null && !(setting.nullable && setting.default !== null);
  const control = choices
    ? createChoiceControl(value ?? selected, choices, onChange, { hasDefaultOption })
    : createTextControl(isUnset ? "" : formatSetting(value), setting.type, onChange);

  function getDefaultText(resolvedSpec) {
    if (setting.required) return choices ? "" : "required";
    // The resolved spec repeats a value that was entered, which says nothing about the default.
    if (getValue(editor.spec, path) != null) return "";
    if (describeDefault) return resolvedSpec ? describeDefault(resolvedSpec) : "";
    const defaultValue = resolvedSpec ? (getValue(resolvedSpec, path) ?? null) : setting.default;
    return defaultValue === undefined ? "" : (defaultValue !== null && formatSetting(defaultValue)) || nullText;
  }
  editor.onResolved((resolvedSpec) => {
    const text = getDefaultText(resolvedSpec);
    if (!choices) control.title = control.placeholder = text;
    else if (hasDefaultOption) control.options[0].text = setting.required ? "" : `default${text && ` (${text})`}`;
  });
  return createField(label, control, { path, hint, isWide });
}
