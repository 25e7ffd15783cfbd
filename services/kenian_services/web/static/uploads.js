// A spec's uploads. A file is removed from the spec as soon as its replacement starts, so no job uses the old one.

import { fetchJson, sendRequest } from "./api.js";
import { createField } from "./controls.js";
import { h } from "./dom.js";
import { getValue, setValue } from "./spec.js";

export const COLUMN_SETTINGS = ["target", "text", "group", "ignore", "categorical", "numeric"];
const ARTIFACT_ID = /sha256:[0-9a-f]{64}/g;

/** Upload `file`, and put its id at `path`. `editor.uploads` holds the latest attempt for each path. */
function uploadFile(editor, path, file) {
  const upload = { name: file.name };
  const isLatest = () => editor.uploads.get(path) === upload;
  upload.done = fetchJson("artifacts", { method: "POST", body: file }).then(
    ({ id }) => {
      if (!isLatest()) return;
      editor.uploads.delete(path);
      editor.spec.file_names = { ...editor.spec.file_names, [id]: file.name.replace(/\p{Cc}/gu, " ") };
      editor.set(path, id, { rebuild: true });
    },
    (error) => {
      upload.error = `${file.name} was not uploaded: ${error.message}`;
      if (isLatest()) editor.rebuild();
    },
  );
  removeFile(editor, path, upload);
}

/** Remove the file at `path` from the spec, with the settings that describe that file. */
function removeFile(editor, path, replacement) {
  const previousId = getValue(editor.spec, path);
  if (replacement) editor.uploads.set(path, replacement);
  else editor.uploads.delete(path);
  setValue(editor.spec, path, undefined);
  if (previousId) {
    const isStillUsed = JSON.stringify({ ...editor.spec, file_names: null }).includes(previousId);
    if (!isStillUsed) setValue(editor.spec, `file_names.${previousId}`, undefined);
    for (const name of path.endsWith(".data") ? [...COLUMN_SETTINGS, "encoding"] : []) {
      setValue(editor.spec, path.replace(/data$/, name), undefined);
    }
  }
  editor.set(path, undefined, { rebuild: true });
}

export function createFileField(editor, label, path, { required }) {
  const [id, upload] = [getValue(editor.spec, path), editor.uploads.get(path)];
  const input = h("input", { type: "file", required, onchange: () => input.files[0] && uploadFile(editor, path, input.files[0]) });
  const fileName = id && (editor.spec.file_names?.[id] ?? `${String(id).slice(0, 19)}…`);
  const status = upload ? !upload.error && `Uploading ${upload.name}…` : fileName && `Uploaded: ${fileName}`;
  const removeButton = h("button.quiet", { type: "button", onclick: () => removeFile(editor, path) }, "Remove the file");
  const field = createField(label, input, { path, isWide: true, hint: [status, !required && (id || upload) && removeButton] });
  field.querySelector(".error").textContent = upload?.error ?? "";
  return field;
}

/** Return a {field, message} error for each file that is missing, failed or still uploading. */
export function getFileErrors(editor, form) {
  return [...form.querySelectorAll("[type=file]")].flatMap((input) => {
    const { path } = input.closest("[data-path]").dataset;
    const upload = editor.uploads.get(path);
    const isMissing = input.required && !getValue(editor.spec, path);
    const message = upload ? (upload.error ?? "Wait for the upload.") : isMissing && "Choose a file.";
    return message ? [{ field: path, message }] : [];
  });
}

/** Ask the service to keep the uploads that `spec` references, even if their jobs are deleted. */
export function holdUploads(spec) {
  const ids = new Set(JSON.stringify(spec).match(ARTIFACT_ID));
  // An upload that is already gone is reported at its field when the spec is validated.
  return Promise.allSettled([...ids].map((id) => sendRequest(`artifacts/${id}/hold`, { method: "POST" })));
}

/** Return {names} or {error} for the table of the workload at `path`, or {} until they are loaded. */
export function getColumns(editor, path) {
  const { data, encoding } = getValue(editor.spec, path) ?? {};
  if (String(data).match(ARTIFACT_ID)?.[0] !== String(data)) return {};
  const key = `${data} ${encoding}`;
  if (!editor.columns.has(key)) {
    editor.columns.set(key, {});
    fetchJson(`artifacts/${data}/columns`, { query: { encoding } })
      .then((names) => ({ names }), (error) => ({ error: error.message }))
      .then((columns) => (editor.columns.set(key, columns), editor.rebuild()));
  }
  return editor.columns.get(key);
}
