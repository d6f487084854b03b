// An elementwise op and its derivative, from live calls, with a control for each attribute and each other input.

import { call, latest } from "./api.js";
import { chart } from "./chart.js";
import { card, fill, h, problem } from "./dom.js";

const POINTS = 401;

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
  return type === "bool" && menu(name, [false, true], value, onchange);
}

const row = (name, control) => control && h("div", { class: "control" }, h("code", {}, name), control);

/** The plot's card, or false for an op that has no such curve. `onattribute(name, value)` hears of changes. */
export function plotCard(op, onattribute) {
  if (!op.elementwise) return false;
  const inputs = op.example.inputs.map((tensor, index) => {
    const port = op.inputs[Math.min(index, op.inputs.length - 1)];
    return (
      tensor && {
        name: port.variadic ? `${port.name}_${index + 1 - op.inputs.length}` : port.name,
        dtype: isFloat(tensor) && port.dtypes.includes("float64") ? "float64" : tensor.dtype,
        differentiable: port.differentiable,
        scalar: !Array.isArray(tensor.data),
        held: isUpstream(port)
          ? 1
          : Number([tensor.data].flat(Infinity).find((value) => value && Number.isFinite(Number(value))) ?? 1),
      }
    );
  });
  const axes = inputs.filter((input) => isFloat(input) && !input.scalar);
  if (!axes.length) return false;

  const attrs = { ...op.example.attrs };
  const range = { from: -4, to: 4 };
  // A gradient op is linear in the gradient that arrives, so its other input has the curve.
  let axis = axes.find((input) => !isUpstream(input)) ?? axes[0];
  const [figure, message, controls] = [h("div", { class: "figure" }), h("div"), h("div")];

  const draw = latest(
    async (signal) => {
      if (!(range.from < range.to)) throw new Error("The range must run from a smaller number to a larger one.");
      const xs = Array.from({ length: POINTS }, (_, k) => range.from + ((range.to - range.from) * k) / (POINTS - 1));
      const dataOf = (input) => (input === axis ? xs : input.scalar ? input.held : xs.map(() => input.held));
      const request = { inputs: inputs.map((input) => input && { dtype: input.dtype, data: dataOf(input) }), attrs };
      if (axis.differentiable) request.wrt = [axis.name];
      const path = `v1/ops/${op.name}${axis.differentiable ? "/gradient" : ""}`;
      const { outputs, gradients = [] } = JSON.parse(await call(path, JSON.stringify(request), signal));
      const curves = [
        { kind: "value", label: outputs[0].name, ys: outputs[0].data.map(Number) },
        ...gradients.map(({ name, data }) => ({
          kind: "gradient",
          label: `∂${outputs[0].name}/∂${name}`,
          ys: data.map(Number),
        })),
      ];
      fill(figure, chart(axis.name, xs, curves));
      figure.classList.remove("stale");
      fill(message);
    },
    (error) => {
      figure.classList.add("stale");
      fill(message, problem(error));
    },
  );
  const setting = (owner, key) => (value) => {
    owner[key] = value;
    draw();
  };

  const heldRows = h("div");
  const showHeld = () => {
    const control = (input) =>
      isFloat(input)
        ? slider(input.name, input.held, setting(input, "held"))
        : numberBox(input.name, input.held, setting(input, "held"), 1);
    fill(
      heldRows,
      inputs.map((input) => input && input !== axis && row(input.name, control(input))),
    );
  };
  const chooseAxis = (name) => {
    axis = axes.find((input) => input.name === name);
    showHeld();
    draw();
  };
  const attributeRow = (attr) => {
    const onchange = (value) => {
      setting(attrs, attr.name)(value);
      onattribute(attr.name, value);
    };
    return row(attr.name, attributeControl(attr, attrs[attr.name] ?? attr.default, onchange));
  };
  fill(
    controls,
    op.attrs.map(attributeRow),
    heldRows,
    h(
      "div",
      { class: "control" },
      axes.length > 1
        ? menu(
            "Input to vary",
            axes.map(({ name }) => name),
            axis.name,
            chooseAxis,
          )
        : h("code", {}, axis.name),
      ["from", numberBox("From", range.from, setting(range, "from"))],
      ["to", numberBox("To", range.to, setting(range, "to"))],
    ),
  );
  showHeld();
  draw();
  return card("Plot", figure, message, controls);
}
