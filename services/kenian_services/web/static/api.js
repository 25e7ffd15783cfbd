// The REST API. The token lives in this tab's session storage, and is sent only in a header.

import { createField } from "./controls.js";
import { h, showDialog } from "./dom.js";

const TOKEN_KEY = "kenian-token";
let pendingSignIn = null;

export class ApiError extends Error {
  constructor(status, { detail, errors }) {
    super(detail);
    this.status = status;
    this.errors = errors?.length ? errors : [{ field: "", message: detail }];
  }
}

/** Return any error as a list of {field, message}. */
export const toFieldErrors = (error) => error.errors ?? [{ field: "", message: error.message }];

async function requestToken(wasRejected) {
  const input = h("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
  const body = createField("Token", input, { hint: "The service's KENIAN_TOKEN. It is stored in this tab only." });
  if (wasRejected) body.querySelector(".error").textContent = "That token was not accepted.";
  const isAccepted = await showDialog({ title: "This service needs a token", body, acceptLabel: "Sign in" });
  if (isAccepted) sessionStorage.setItem(TOKEN_KEY, input.value.trim());
  pendingSignIn = null;
  return isAccepted;
}

export async function sendRequest(route, { query = {}, ...options } = {}) {
  const parameters = Object.entries(query)
    .flatMap(([name, values]) => [values].flat().map((value) => [name, value]))
    .filter(([, value]) => value != null && value !== "");
  const url = `v1/${route}${parameters.length ? `?${new URLSearchParams(parameters)}` : ""}`;
  for (;;) {
    const token = sessionStorage.getItem(TOKEN_KEY);
    const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
    const response = await fetch(url, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The service does not answer.");
    });
    if (response.ok) return response;
    if (response.status === 401) {
      if (token !== sessionStorage.getItem(TOKEN_KEY)) continue;
      if (await (pendingSignIn ??= requestToken(token))) continue;
      throw new ApiError(401, { detail: "This service needs a token." });
    }
    const fallback = { detail: `The service answered with status ${response.status}.` };
    throw new ApiError(response.status, await response.json().catch(() => fallback));
  }
}

export const fetchJson = async (route, options) => (await sendRequest(route, options)).json();
export const fetchText = async (route, options) => (await sendRequest(route, options)).text();

/** POST `body`, which is JSON text, and return the parsed response. */
export const postJson = (route, body, { headers, ...options } = {}) =>
  fetchJson(route, { method: "POST", body, headers: { "Content-Type": "application/json", ...headers }, ...options });

/** Yield the documents of a server-sent event stream. EventSource cannot send the token. */
export async function* readEvents(route, signal) {
  const response = await sendRequest(route, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}

export async function downloadFile(route, fileName) {
  const href = URL.createObjectURL(await (await sendRequest(route)).blob());
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
