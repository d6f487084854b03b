// A request to edit and send, its reply, and the same call as code.

import { call, latest } from "./api.js";
import { card, fill, h, problem, tabs } from "./dom.js";
import { format, isRecord, parse } from "./json.js";
import { curl, python } from "./snippets.js";

const SHOWN_CHARACTERS = 10_000;
const COST_LABELS = {
  flops: "flops",
  bytes_read: "bytes read",
  bytes_written: "bytes written",
  params_bytes: "parameter bytes",
};

const cut = (text) => (text.length > SHOWN_CHARACTERS ? `${text.slice(0, SHOWN_CHARACTERS)} …` : text);

/** The reply spells a float32 with a float64's digits. These are the fewest that mean the same float32. */
function elementText(element, dtype) {
  const value = Number(element.text);
  if (!dtype.includes("float") || dtype === "float64" || !value) return String(element).replace(/\.0$/, "");
  const candidates = Array.from({ length: 9 }, (_, k) => Number(value.toPrecision(k + 1)));
  return String(candidates.find((candidate) => Math.fround(candidate) === value));
}

function dataText(data, dtype, depth = 1) {
  if (!Array.isArray(data)) return elementText(data, dtype);
  const separator = Array.isArray(data[0]) ? `,\n${" ".repeat(depth)}` : ", ";
  return `[${data.map((item) => dataText(item, dtype, depth + 1)).join(separator)}]`;
}

function tensorView({ name, dtype, shape, data }, kind) {
  return h(
    "div",
    { class: `tensor ${kind}` },
    h(
      "div",
      {},
      h("b", {}, kind === "gradient" && "∂", name),
      h("span", { class: "type" }, `${dtype}[${shape.join(", ")}]`),
    ),
    data !== undefined && h("pre", {}, cut(dataText(data, dtype))),
  );
}

function replyView(text) {
  const { outputs, gradients = [], cost, memory } = parse(text);
  const figure = (label, count) => h("div", {}, h("b", {}, BigInt(count.text).toLocaleString("en")), label);
  const costs = () => Object.entries(COST_LABELS).map(([key, label]) => figure(label, cost[key]));
  return [
    outputs.map((tensor) => tensorView(tensor, "value")),
    gradients.map((tensor) => tensorView(tensor, "gradient")),
    cost && h("div", { class: "costs" }, costs(), figure("peak bytes", memory)),
    h("details", {}, h("summary", {}, "The reply as JSON"), h("pre", {}, cut(text))),
  ];
}

/** For a model whose inputs are too large to write out: their shapes, which is enough for a plan. */
function shapesOnly({ inputs }) {
  const tensor = ({ dtype, shape }) => ({
    dtype,
    shape: (shape ?? []).map((size) => (Number.isInteger(size) ? size : 1)),
  });
  return { inputs: Object.fromEntries(inputs.map((input) => [input.name, tensor(input)])) };
}

/** `kind` is "op" or "model". Gives the cards, and a function that writes an attribute into the request. */
export function runner(kind, target) {
  const differentiable = target.inputs.some((input) => input.differentiable);
  const verbs = { ...(differentiable && { gradient: "Gradient" }), run: "Value", plan: "Plan" };
  const offered = target.example ? verbs : { plan: verbs.plan, ...verbs };
  const example = format(target.example ?? shapesOnly(target));
  let [verb] = Object.keys(offered);
  let snippetOf = curl;

  const editor = h("textarea", { "aria-label": "Request", spellcheck: "false" }, example);
  const reply = h("div", { class: "reply", role: "status", "aria-label": "Reply" });
  const [route, snippet] = [h("code", { class: "route" }), h("pre", { class: "snippet", tabindex: 0 })];
  const path = () => `v1/${kind}s/${encodeURIComponent(target.name)}${verb === "run" ? "" : `/${verb}`}`;

  const refresh = () => {
    editor.rows = Math.min(20, editor.value.split("\n").length);
    fill(route, `POST /${path()}`);
    fill(snippet, snippetOf({ kind, name: target.name, verb, path: path(), body: editor.value }));
    fill(copyButton, "Copy");
  };
  const send = latest(
    async (signal) => {
      fill(reply, replyView(await call(path(), editor.value, signal)));
    },
    (error) => fill(reply, problem(error)),
  );
  const copy = () => {
    // The clipboard API is missing on plain HTTP, except on loopback, and this works everywhere.
    getSelection().selectAllChildren(snippet);
    if (document.execCommand("copy")) fill(copyButton, "Copied");
    getSelection().empty();
  };
  const copyButton = h("button", { onclick: copy });
  const update = () => {
    refresh();
    send();
  };
  const reset = () => {
    editor.value = example;
    update();
  };
  const setAttribute = (name, value) => {
    const request = parse(editor.value);
    if (!isRecord(request)) return;
    request.attrs = { ...request.attrs, [name]: value };
    if (value === undefined) delete request.attrs[name];
    editor.value = format(request);
    update();
  };
  const chooseVerb = (chosen) => {
    verb = chosen;
    update();
  };
  const chooseLanguage = (language) => {
    snippetOf = { curl, python }[language];
    refresh();
  };
  editor.addEventListener("input", refresh);
  editor.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => key === "Enter" && (ctrlKey || metaKey) && send());
  update();

  const toolbar = (...children) => h("div", { class: "toolbar" }, children);
  const cards = [
    card(
      "Try it",
      toolbar(tabs("Verb", offered, chooseVerb), route),
      editor,
      toolbar(
        h("button", { class: "primary", onclick: () => send() }, "Run"),
        h("button", { onclick: reset }, "Reset"),
        h("span", { class: "note" }, h("kbd", {}, "Ctrl"), " ", h("kbd", {}, "Enter"), " runs it"),
      ),
      reply,
    ),
    card("As code", toolbar(tabs("Language", { curl: "curl", python: "Python" }, chooseLanguage), copyButton), snippet),
  ];
  return { cards, setAttribute };
}
