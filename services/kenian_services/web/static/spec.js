// Read and edit a spec. A path is a dotted string, such as "baseline.params.lr", or a list of keys.

const toKeys = (path) => (Array.isArray(path) ? path : path.split("."));

export const getValue = (spec, path) => toKeys(path).reduce((section, key) => section?.[key], spec);

/** Set the value at `path`. `undefined` removes it, and any section that this leaves empty. */
export function setValue(section, path, value) {
  const [key, ...remainingKeys] = toKeys(path);
  if (remainingKeys.length) {
    if (typeof section[key] !== "object" || section[key] === null) section[key] = {};
    setValue(section[key], remainingKeys, value);
    if (!Array.isArray(section) && !Object.keys(section[key]).length) delete section[key];
  } else if (value === undefined) delete section[key];
  else section[key] = value;
}

export const isEqual = (a, b) => JSON.stringify(a) === JSON.stringify(b);

export const listWorkloads = (spec) => spec.workloads ?? [spec.workload];

/** Replace the short forms, such as "baseline": "adamw", with the objects that the form edits. */
export function expandShortForms(spec) {
  for (const [field, key] of [["workload", "name"], ["workloads", "name"], ["baseline", "optimizer"], ["candidates", "optimizer"]]) {
    const expand = (value) => (typeof value === "string" ? { [key]: value } : value);
    if (field in spec) spec[field] = Array.isArray(spec[field]) ? spec[field].map(expand) : expand(spec[field]);
  }
  return spec;
}

/** Remove a setting from the arm at `armPath`, including its per-workload overrides. */
export function removeSetting(spec, armPath, name, { exceptPath } = {}) {
  const labels = Object.keys(getValue(spec, `${armPath}.by_workload`) ?? {});
  for (const prefix of [[], ...labels.map((label) => ["by_workload", label])]) {
    for (const section of ["params", "search"]) {
      const path = [...toKeys(armPath), ...prefix, section, name];
      if (path.join(".") !== exceptPath && getValue(spec, path) !== undefined) setValue(spec, path, undefined);
    }
  }
}

/** Return a resolved arm's {params, search} on each workload. */
export function listArmSettings(resolvedSpec, armPath) {
  const arm = getValue(resolvedSpec, armPath);
  if (!arm) return [];
  return listWorkloads(resolvedSpec).map(({ label }) => ({
    params: { ...arm.params, ...arm.by_workload[label]?.params },
    search: { ...arm.search, ...arm.by_workload[label]?.search },
  }));
}

function removeEntries(section, isDefault) {
  for (const [name, value] of Object.entries(section ?? {})) if (isDefault(name, value)) delete section[name];
}

/** Return a resolved spec without its defaults, for jobs that did not store the submitted spec. */
export function removeDefaults(resolvedSpec, catalog) {
  const spec = structuredClone(resolvedSpec);
  const workloads = listWorkloads(spec);
  for (const arm of spec.kind === "benchmark" ? [...spec.candidates, spec.baseline] : []) {
    const settings = catalog.optimizers[arm.optimizer]?.settings;
    for (const workload of workloads) {
      const entry = catalog.workloads[workload.name];
      const label = workload.label ?? workload.name;
      const baselineRates = spec.baseline.by_workload?.[label]?.search?.lr ?? spec.baseline.search?.lr;
      const defaultRates = arm === spec.baseline ? entry?.rates : baselineRates;
      for (const section of [arm.by_workload?.[label], (workloads.length === 1 || !arm.by_workload?.[label]) && arm]) {
        removeEntries(section?.search, (name, value) => name === "lr" && isEqual(value, defaultRates));
        removeEntries(section?.params, (name, value) => name !== "lr" && isEqual(value, entry?.optimizer_defaults[name] ?? settings?.[name]?.default));
      }
    }
    removeEntries(arm.params, (name, value) => name !== "lr" && isEqual(value, settings?.[name]?.default));
    if (String(arm.label).replace(/ \(\d+\)$/, "") === arm.optimizer) delete arm.label;
  }
  for (const workload of workloads) {
    removeEntries(workload, (name, value) => isEqual(value, catalog.workloads[workload.name]?.settings[name]?.default));
    if (workload.label === workload.name) delete workload.label;
  }
  return spec;
}
