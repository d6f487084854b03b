// Calls to the service. A refusal for want of a key asks the user for it, and the call is made again.

import { h, problem } from "./dom.js";

export const ROOT = new URL("..", import.meta.url);
const KEY_ITEM = `opserve key ${ROOT.pathname}`;

export const apiKey = () => sessionStorage.getItem(KEY_ITEM);

let asking = null;

/** Resolves once a key is entered. If the dialog is dismissed, a button stays on the page to bring it back. */
function askForKey() {
  asking ??= new Promise((resolve) => {
    const input = h("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
    const onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY_ITEM, input.value.trim());
      dialog.close();
      dialog.remove();
      reminder.remove();
      asking = null;
      resolve();
    };
    const form = h(
      "form",
      { onsubmit },
      h("h2", {}, "This service needs its key"),
      h("p", {}, "It is the value of OPSERVE_API_KEY, and is kept only in this tab."),
      apiKey() !== null && problem({ message: "That key is wrong." }),
      h("label", {}, "API key", input),
      h("button", { class: "primary" }, "Continue"),
    );
    const dialog = h("dialog", { "aria-label": "This service needs its key" }, form);
    const reopen = h("button", { class: "primary", onclick: () => dialog.showModal() }, "Enter the key");
    const reminder = h("p", { class: "reminder" }, "This service answers only with its key.", reopen);
    document.querySelector("main").prepend(reminder);
    document.body.append(dialog);
    // A dialog hands the focus back when it closes.
    reopen.focus();
    dialog.showModal();
  });
  return asking;
}

/** The reply's text: to a POST of `body` if there is one. Throws an error with the service's message, `code` and `loc`. */
export async function call(path, body, signal) {
  const key = apiKey();
  const headers = { ...(body != null && { "Content-Type": "application/json" }) };
  if (key) headers.Authorization = `Bearer ${key}`;
  const method = body == null ? "GET" : "POST";
  const reply = await fetch(new URL(path, ROOT), { method, headers, body, signal }).catch(() => {
    throw new Error("The service cannot be reached.");
  });
  if (reply.ok) return reply.text();
  if (reply.status === 401) {
    if (key === apiKey()) await askForKey();
    return call(path, body, signal);
  }
  // A proxy's own errors are not JSON.
  const { code, detail, loc } = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(detail ?? `The reply has the status ${reply.status}.`), { code, loc });
}

export const get = async (path, signal) => JSON.parse(await call(path, null, signal));

/** Wraps `task(signal, …)` so that a new call abandons the last one. Only the newest reports a failure. */
export function latest(task, onerror) {
  let running;
  return async (...values) => {
    running?.abort();
    const { signal } = (running = new AbortController());
    try {
      await task(signal, ...values);
    } catch (error) {
      if (!signal.aborted) onerror(error);
    }
  };
}
