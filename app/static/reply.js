// A reply: its tensors, or a plan's shapes and costs.

import { h } from "./dom.js";
import { heatMap } from "./heatmap.js";
import { parse } from "./json.js";

const SHOWN_CHARACTERS = 10_000;
const COST_LABELS = {
  flops: "flops",
  bytes_read: "bytes read",
  bytes_written: "bytes written",
  params_bytes: "parameter bytes",
};

/** For each field of a reply, its colour and how it names a tensor. */
const FIELDS = {
  outputs: ["value", (name) => name],
  gradients: ["gradient", (name) => `∂${name}`],
  tangents: ["gradient", (name) => `tangent of ${name}`],
  gradient_tangents: ["second", (name) => `tangent of ∂${name}`],
  hessians: ["second", (name) => `∂²${name}`],
};
// A larger tensor that has a heat map keeps its numbers folded away.
const UNFOLDED_CHARACTERS = 600;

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

function tensorView({ dtype, shape, data }, kind, label, map) {
  const numbers = data !== undefined && h("pre", {}, cut(dataText(data, dtype)));
  const folds = map && numbers.textContent.length > UNFOLDED_CHARACTERS;
  return h(
    "div",
    { class: `tensor ${kind}` },
    h("div", {}, h("b", {}, label), h("span", { class: "type" }, `${dtype}[${shape.join(", ")}]`)),
    folds ? h("details", {}, h("summary", {}, "The numbers"), numbers) : numbers,
    map,
  );
}

export function replyView(request, text) {
  const reply = parse(text);
  const { cost, memory } = reply;
  const tensors = ([field, [kind, labelOf]]) =>
    reply[field]?.map((tensor, index) => {
      const label = labelOf(tensor.name);
      return tensorView(tensor, kind, label, heatMap(request, reply, field, index, label));
    });
  const figure = (label, count) => h("div", {}, h("b", {}, BigInt(count.text).toLocaleString("en")), label);
  const costs = () => Object.entries(COST_LABELS).map(([key, label]) => figure(label, cost[key]));
  return [
    Object.entries(FIELDS).map(tensors),
    cost && h("div", { class: "costs" }, costs(), figure("peak bytes", memory)),
    h("details", {}, h("summary", {}, "The reply as JSON"), h("pre", {}, cut(text))),
  ];
}
