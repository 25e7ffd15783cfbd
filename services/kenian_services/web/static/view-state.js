// A view's state for each entry of the browser's history, which Reload and Back restore.

const statesByEntry = new Map();

export const createRandomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** Change the URL's fragment without creating a history entry. */
export const replaceHash = (hash) => history.replaceState(history.state, "", hash);

/** Return the current entry's mutable state. Blobs, and state over the storage quota, are lost on reload. */
export function loadViewState() {
  if (!history.state?.entry) history.replaceState({ entry: `kenian-${createRandomKey()}` }, "");
  const { entry } = history.state;
  if (!statesByEntry.has(entry)) statesByEntry.set(entry, JSON.parse(sessionStorage.getItem(entry)) ?? {});
  return statesByEntry.get(entry);
}

addEventListener("pagehide", () => {
  for (const [entry, state] of [...statesByEntry].reverse()) {
    try {
      sessionStorage.setItem(entry, JSON.stringify(state, (_, value) => (value instanceof Blob ? null : value)));
    } catch {
      sessionStorage.removeItem(entry);
    }
  }
});
