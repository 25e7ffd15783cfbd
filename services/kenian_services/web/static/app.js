// The router. The URL's fragment selects the view, and leaving a view aborts its requests.

import { h, setChildren, showConnectionError, showError } from "./dom.js";
import { showJob } from "./job.js";
import { showList } from "./list.js";
import { loadViewState } from "./view-state.js";

let viewController = new AbortController();

async function showCurrentView() {
  viewController.abort();
  const { signal } = (viewController = new AbortController());
  const [path, search] = location.hash.slice(2).split("?");
  const [name, id] = path.split("/");
  const section = ["new", "compare"].includes(name) ? name : "jobs";
  for (const link of document.querySelectorAll("[data-section]")) {
    link.ariaCurrent = link.dataset.section === section ? "page" : null;
  }
  showError(null);
  showConnectionError(null);
  const state = loadViewState();
  // A view calls this once it has its full height.
  const restoreScroll = () => {
    if (signal.aborted) return;
    scrollTo(0, state.scroll ?? 0);
    addEventListener("scroll", () => (state.scroll = scrollY), { signal });
  };
  const context = { view: h("div"), query: new URLSearchParams(search), signal, state, restoreScroll };
  setChildren(document.getElementById("view"), context.view);
  scrollTo(0, 0);
  try {
    if (section === "new") await (await import("./form.js")).showForm(context);
    else if (section === "compare") await (await import("./compare.js")).showCompare(context);
    else if (id) await showJob(context, encodeURIComponent(id));
    else await showList(context);
  } catch (error) {
    if (!signal.aborted) showError(error);
  }
}

// The second click of a double click would hit whichever button replaced the first one.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button, .button")) return;
  event.preventDefault();
  event.stopPropagation();
}

history.scrollRestoration = "manual";
addEventListener("click", ignoreSecondClick, { capture: true });
addEventListener("hashchange", showCurrentView);
showCurrentView();
