// Generic elements. They are built from nodes and strings, never from markup, so users' text cannot inject HTML.

/** Create an element, hyperscript style: `tag` may be followed by ".class" names. */
export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(key, value === true ? "" : value);
  }
  return setChildren(element, ...children);
}

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat().filter((child) => child || child === 0));
  return element;
}

/** Replace only the children that differ, so that focus, selection and scroll position survive. */
export function patchChildren(element, children) {
  const nodes = children.filter(Boolean);
  nodes.forEach((node, index) => {
    const previous = element.children[index];
    if (!previous) element.append(node);
    else if (!previous.isEqualNode(node)) previous.replaceWith(node);
  });
  while (element.children.length > nodes.length) element.lastChild.remove();
}

export const createBadge = (status) => h(`span.badge.${status}`, {}, status);

export const createNotes = (texts) => texts?.length > 0 && h("ul.notes", {}, texts.map((text) => h("li", {}, text)));

/** `facts` holds [label, value, optional detail] entries. */
export function createFacts(facts) {
  const createFact = ([label, value, detail]) => h("div", {}, h("dt", {}, label), h("dd", {}, value), detail && h("dd.caption", {}, detail));
  return h("dl.facts", {}, facts.filter(Boolean).map(createFact));
}

/** The first `labelCount` columns are text, and the others are aligned as numbers. */
export function createRow(cellTag, cells, labelCount) {
  return h("tr", {}, cells.map((cell, index) => h(index < labelCount ? cellTag : `${cellTag}.numeric`, {}, cell)));
}

export function createTable(header, body, labelCount) {
  return h("div.scroll", { tabindex: 0 }, h("table", {}, h("thead", {}, createRow("th", header, labelCount)), body));
}

export function createHeading(title, subtitle, ...actions) {
  document.title = `${title} · Kenian`;
  const text = h("div", {}, h("h1", {}, title), h("p.meta", {}, subtitle));
  return h("header.heading", {}, text, h("div.actions", {}, actions));
}

export function createSelect(options, attributes = {}) {
  return h("select", attributes, options.map(([value, text]) => h("option", { value }, text)));
}

export const reloadView = () => dispatchEvent(new Event("hashchange"));

/** Show an error until the next action or navigation. `null` clears it. */
export function showError(error) {
  if (error?.name === "AbortError") return;
  const signIn = error?.status === 401 && h("button", { type: "button", onclick: reloadView }, "Sign in");
  setChildren(document.getElementById("alert"), error?.message, signIn);
}

/** Show a background request's error separately, so that its success never clears an action's error. */
export function showConnectionError(error) {
  if (error?.name === "AbortError") return;
  setChildren(document.getElementById("connection"), error && `${error.message} This page keeps trying.`);
}

/** Create a button that is disabled while `run` is pending, and shows its error if it fails. */
export function createActionButton(tag, label, run) {
  const button = h(tag, { type: "button" }, label);
  button.addEventListener("click", async () => {
    button.disabled = true;
    showError(null);
    try {
      await run();
    } catch (error) {
      showError(error);
    }
    button.disabled = false;
  });
  return button;
}

/**
 * Show a modal dialog, and resolve to whether it was accepted. It closes when `signal` aborts,
 * and stays open if `validate(form)` resolves to false.
 */
export function showDialog({ title, body, acceptLabel, cancelLabel, isDestructive, signal, validate }) {
  const cancel = cancelLabel && h("button", { type: "button", onclick: () => dialog.close() }, cancelLabel);
  const accept = h(isDestructive ? "button.danger" : "button.primary", {}, acceptLabel);
  const form = h("form", {}, h("h2", {}, title), body, h("div.actions", {}, cancel, accept));
  const dialog = h("dialog.card", { "aria-label": title }, form);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    accept.disabled = true;
    if (!validate || (await validate(form))) dialog.close("accepted");
    accept.disabled = false;
  });
  signal?.addEventListener("abort", () => dialog.close());
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "accepted");
    });
  });
}
