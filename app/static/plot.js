// An elementwise op and two derivatives, from live calls, with a control for each attribute and each other input.

import { call, latest } from "./api.js";
import { chart } from "./chart.js";
import { card, fill, h, problem } from "./dom.js";
import { recall, remember } from "./drafts.js";
import { inline, isRecord } from "./json.js";

const POINTS = 401;
const RANGE = { from: -4, to: 4 };

const isUpstream = ({ name }) => /^(d[A-Zy]|epsilon)$/.test(name);
const isFloat = (tensor) => tensor?.dtype.includes("float");

function numberBox(label, value, onchange, step = "any") {
  const oninput = ({ target }) => onchange(target.value === "" ? undefined : target.valueAsNumber);
  return h("input", { type: "number", step, value, "aria-label": label, oninput });
}

function slider(name, value, onchange) {
  const reach = Math.max(2, Math.ceil(2 * Math.abs(Number(value) || 0)));
  const range = h("input", {
    type: "range",
    min: -reach,
    max: reach,
    step: 0.01,
    value: value ?? 0,
    "aria-label": name,
  });
  const box = numberBox(`${name} value`, value, (typed) => {
    range.value = typed ?? 0;
    onchange(typed);
  });
  range.addEventListener("input", () => {
    box.value = range.value;
    onchange(range.valueAsNumber);
  });
  return [range, box];
}

function menu(name, choices, value, onchange) {
  const options = choices.map((choice) => h("option", { selected: choice === value }, String(choice)));
  return h(
    "select",
    { "aria-label": name, onchange: ({ target }) => onchange(choices[target.selectedIndex]) },
    options,
  );
}

function attributeControl({ name, type, choices }, value, onchange) {
  if (choices.length) return menu(name, choices, value, onchange);
  if (type === "float") return slider(name, value, onchange);
  if (type === "int") return numberBox(name, value, onchange, 1);
  return type === "bool" && menu(name, [false, true], Boolean(value), onchange);
}

const row = (name, control) => control && h("div", { class: "control" }, h("code", {}, name), control);

const dataOf = (tensor) => (isRecord(tensor) ? tensor.data : tensor);

/** The inputs that a request gives, each with the value that it is held at. Their dtypes are the example's. */
function inputsOf(op, given) {
  const count = Math.max(op.inputs.length, Object.keys(given).length);
  const inputs = Array.from({ length: count }, (_, index) => {
    const port = op.inputs[Math.min(index, op.inputs.length - 1)];
    const name = port.variadic ? `${port.name}_${index + 1 - op.inputs.length}` : port.name;
    const key = Array.isArray(given) ? index : name;
    if (given[key] == null) return null;
    const usual = op.example.inputs[index] ?? (port.variadic ? op.example.inputs.at(-1) : null);
    const elements = [dataOf(given[key])].flat(Infinity).map((element) => Number(element ?? NaN));
    const telling = elements.find((value) => value && Number.isFinite(value)) ?? (elements[0] === 0 ? 0 : 1);
    const widens = (!usual || isFloat(usual)) && port.dtypes.includes("float64");
    return {
      name,
      key,
      dtype: widens ? "float64" : (usual?.dtype ?? port.dtypes[0]),
      differentiable: port.differentiable,
      scalar: !Array.isArray(usual?.data),
      held: isUpstream(port) && elements.length > 1 ? 1 : telling,
    };
  });
  return inputs.slice(0, inputs.findLastIndex(Boolean) + 1);
}

const axesOf = (inputs) => inputs.filter((input) => isFloat(input) && !input.scalar);

async function curvesOf(op, inputs, attrs, axis, xs, signal) {
  const valuesOf = (input) => (input === axis ? xs : input.scalar ? input.held : xs.map(() => input.held));
  const request = { inputs: inputs.map((input) => input && { dtype: input.dtype, data: valuesOf(input) }), attrs };
  const ask = async (verb, fields) =>
    JSON.parse(await call(`v1/ops/${op.name}${verb}`, JSON.stringify({ ...request, ...fields }), signal));
  // Each element depends on its own alone, so the Hessian times ones is the second derivative.
  const [wrt, tangents] = [[axis.name], { [axis.name]: xs.map(() => 1) }];
  const withoutSecond = (error) => (error.code === "no_gradient" ? ask("/gradient", { wrt }) : Promise.reject(error));
  const reply = await (axis.differentiable ? ask("/gradient", { wrt, tangents }).catch(withoutSecond) : ask(""));
  const [{ name, data }] = reply.outputs;
  const ys = data.map(Number);
  // A formula such as Log's 1 / x goes on where the function does not.
  const derivative = (kind, label, tensors = []) =>
    tensors.map(({ data }) => ({ kind, label, ys: data.map((y, k) => (Number.isNaN(ys[k]) ? NaN : Number(y))) }));
  return [
    { kind: "value", label: name, ys },
    ...derivative("gradient", `∂${name}/∂${axis.name}`, reply.gradients),
    ...derivative("second", `∂²${name}/∂${axis.name}²`, reply.gradient_tangents),
  ];
}

/** Writes a held value into the request, if that has one number for the input. */
function holdIn({ inputs }, { key, held }) {
  if (inputs?.[key] == null || Array.isArray(dataOf(inputs[key]))) return;
  inputs[key] = isRecord(inputs[key]) ? { ...inputs[key], data: held } : held;
}

/** The plot, which follows the request and changes it through `amend`. Null for an op that has no such curve. */
export function plotOf(op, amend) {
  if (!op.elementwise || !axesOf(inputsOf(op, op.example.inputs)).length) return null;
  const page = `plot ${op.name}`;
  let view = recall(page) ?? { ...RANGE };
  let [inputs, attrs, followed] = [[], {}, null];
  const [figure, message, controls] = [h("div", { class: "figure" }), h("div"), h("div")];
  // A gradient op is linear in the gradient that arrives, so its other input has the curve.
  const varied = (axes = axesOf(inputs)) =>
    axes.find(({ name }) => name === view.axis) ?? axes.find((input) => !isUpstream(input)) ?? axes[0];

  const draw = latest(
    async (signal) => {
      const [{ from, to }, axis] = [view, varied()];
      figure.classList.add("stale");
      controls.inert = !axis;
      if (!axis) return fill(message, h("p", { class: "note" }, "The plot waits for a request with inputs."));
      if (!(from < to)) throw new Error("The range must run from a smaller number to a larger one.");
      const xs = Array.from({ length: POINTS }, (_, k) => from + ((to - from) * k) / (POINTS - 1));
      if (!xs.every((x, k) => Number.isFinite(x) && x !== xs[k - 1]))
        throw new Error("The range is too wide or too narrow for float64.");
      fill(figure, chart(axis.name, xs, await curvesOf(op, inputs, attrs, axis, xs, signal)));
      figure.classList.remove("stale");
      fill(message);
    },
    (error) => fill(message, problem(error)),
  );

  const changeView = (key) => (value) => {
    remember(page, (view = { ...view, [key]: value }));
    if (key === "axis") showControls();
    draw();
  };
  const changeRequest = (change) => {
    followed = null;
    amend(change);
    draw();
  };
  const attributeRow = (attr) => {
    const set = (owner, value) => (value === undefined ? delete owner[attr.name] : (owner[attr.name] = value));
    const onchange = (value) => {
      set(attrs, value);
      changeRequest((request) => set((request.attrs = { ...request.attrs }), value));
    };
    return row(attr.name, attributeControl(attr, attrs[attr.name] ?? attr.default, onchange));
  };
  const heldRow = (input) => {
    const onchange = (value) => {
      if (value === undefined) return;
      input.held = value;
      changeRequest((request) => holdIn(request, input));
    };
    const { name, held } = input;
    return row(name, isFloat(input) ? slider(name, held, onchange) : numberBox(name, held, onchange, 1));
  };
  const showControls = () => {
    const [axis, names] = [varied(), axesOf(inputs).map(({ name }) => name)];
    if (!axis) return;
    const rangeRow = h(
      "div",
      { class: "control" },
      names.length > 1 ? menu("Input to vary", names, axis.name, changeView("axis")) : h("code", {}, axis.name),
      ["from", numberBox("From", view.from, changeView("from"))],
      ["to", numberBox("To", view.to, changeView("to"))],
    );
    const held = inputs.filter((input) => input && input !== axis);
    fill(controls, op.attrs.map(attributeRow), held.map(heldRow), rangeRow);
  };

  const follow = (request) => {
    inputs = inputsOf(op, Object(request?.inputs));
    attrs = isRecord(request?.attrs) ? JSON.parse(inline(request.attrs)) : {};
    const asked = JSON.stringify([inputs, attrs]);
    showControls();
    if (asked !== followed) draw();
    followed = asked;
  };
  const reset = () => {
    remember(page, (view = { ...RANGE }));
    followed = null;
  };
  return { card: card("Plot", figure, message, controls), follow, reset };
}
