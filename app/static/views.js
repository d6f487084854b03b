// The page of an op and the page of a model.

import { card, h, joined, prose } from "./dom.js";
import { plotOf } from "./plot.js";
import { runner } from "./runner.js";

export const linkTo = (kind, name) => `#${kind}/${encodeURIComponent(name)}`;

const DTYPE_GROUPS = {
  floats: ["float16", "bfloat16", "float32", "float64"],
  integers: ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
};
const FLAGS = { optional: "optional", variadic: "variadic", required: "required", decides_shape: "decides a shape" };
const LISTED_INTERNALS = 2000;

const badge = (text, kind = "") => h("span", { class: `badge ${kind}` }, text);

function dtypesText(dtypes) {
  const groups = Object.entries(DTYPE_GROUPS).filter(([, members]) => members.every((name) => dtypes.includes(name)));
  const others = dtypes.filter((name) => !groups.some(([, members]) => members.includes(name)));
  return [...groups.map(([group]) => group), ...others].join(", ");
}

function heading(name, badges, doc) {
  const paragraphs = doc.split("\n\n").map((text) => text && h("p", {}, prose(text)));
  return h("header", {}, h("div", { class: "title" }, h("h1", {}, name), badges), paragraphs);
}

function fields(title, items, typeOf) {
  const row = (item) => [
    h("dt", {}, h("code", {}, item.name)),
    h(
      "dd",
      {},
      h(
        "div",
        { class: "facts" },
        h("span", { class: "type" }, typeOf(item)),
        Object.entries(FLAGS).map(([flag, text]) => item[flag] && badge(text)),
        "differentiable" in item && (item.differentiable ? badge("differentiable", "gradient") : badge("no gradient")),
      ),
      prose(item.doc ?? ""),
    ),
  ];
  return items.length > 0 && [title && h("h3", {}, title), h("dl", {}, items.map(row))];
}

function attributeText({ type, choices, default: usual }) {
  const accepted = choices.length ? choices.map((choice) => JSON.stringify(choice)).join(" | ") : type;
  return usual === null ? accepted : `${accepted}, default ${JSON.stringify(usual)}`;
}

function schemaCard(op) {
  const portText = ({ type, dtypes }) => (dtypes.length > 1 ? `${type}: ${dtypesText(dtypes)}` : dtypes[0]);
  const reuse = ([input, output]) =>
    `${portName(op.outputs, output)} may take the memory of ${portName(op.inputs, input)}. `;
  return card(
    "Schema",
    fields("Inputs", op.inputs, portText),
    fields("Outputs", op.outputs, portText),
    fields("Attributes", op.attrs, attributeText),
    op.inplace.length > 0 && h("p", { class: "note" }, "In place: ", op.inplace.map(reuse)),
  );
}

function portName(ports, index) {
  const last = ports.length - 1;
  return ports[last].variadic && index >= last ? `${ports[last].name}_${index - last}` : ports[index].name;
}

function wire(op, source) {
  const [, gradient, side, index] = (typeof source === "string" && source.match(/^(G?)([IO])\((\d+)\)$/)) || [];
  if (!side) return h("span", {}, typeof source === "string" ? source : JSON.stringify(source?.data ?? source));
  const name = portName(side === "I" ? op.inputs : op.outputs, Number(index));
  return h("span", { class: `wire ${gradient ? "gradient" : "value"}` }, source, h("small", {}, gradient && "∂", name));
}

function gradientCard(op) {
  if (op.gradient === null) {
    const isDerived = op.inputs.some((input) => input.differentiable);
    return card("Gradient", h("p", {}, isDerived ? "It is derived from the op's own definition." : "It has none."));
  }
  if (!op.gradient.length) return card("Gradient", h("p", {}, "Zeros: it emits no nodes."));
  const node = ({ op: name, inputs, outputs, attrs }) => {
    const settings = Object.entries(attrs).map(([key, value]) =>
      h("span", { class: "setting" }, `${key}=${JSON.stringify(value)}`),
    );
    return h(
      "li",
      {},
      joined(
        outputs.map((output) => wire(op, output)),
        ", ",
      ),
      " = ",
      h("a", { href: linkTo("ops", name) }, name),
      ["(", joined([...inputs.map((input) => wire(op, input)), ...settings], ", "), ")"],
    );
  };
  const legend = "The backward nodes for the example. I and O are the inputs and outputs, GI and GO their gradients.";
  return card("Gradient", h("ol", { class: "wiring" }, op.gradient.map(node)), h("p", { class: "note" }, legend));
}

const columns = (left, right) => h("div", { class: "columns" }, h("div", {}, left), h("div", {}, right));

export function opView(op) {
  const badges = [
    badge(op.family),
    op.onnx && badge("ONNX"),
    op.elementwise && badge("elementwise"),
    op.aliases.map((alias) => badge(`alias ${alias}`)),
  ];
  const plot = plotOf(op, (change) => amend(change));
  const { cards, amend } = runner("op", op, plot);
  return [
    heading(op.name, badges, op.doc),
    columns([plot?.card, gradientCard(op), schemaCard(op)], cards),
  ];
}

export function modelView(model) {
  const tensorText = ({ dtype, shape }) => `${dtype}[${shape?.map((size) => size ?? "?").join(", ") ?? "…"}]`;
  const internals = (title, items, typeOf) =>
    items?.length > 0 &&
    h(
      "details",
      {},
      h("summary", {}, `${title} (${items.length})`),
      fields(
        items.length > LISTED_INTERNALS ? `The first ${LISTED_INTERNALS}` : "",
        items.slice(0, LISTED_INTERNALS),
        typeOf,
      ),
    );
  const schema = card(
    "Schema",
    fields("Inputs", model.inputs, tensorText),
    fields("Outputs", model.outputs, tensorText),
    internals("Weights", model.weights, tensorText),
    internals("Inner values", model.values, (value) => value.op),
  );
  const badges = [badge("model"), badge(`version ${model.version}`), badge(`opset ${model.opset}`)];
  return [heading(model.name, badges, model.doc), columns(schema, runner("model", model).cards)];
}
