// A call as a shell command or a Python program. Neither holds the key: they read it from OPSERVE_API_KEY.

import { ROOT, apiKey } from "./api.js";
import { Numeral, inline, isRecord, parse } from "./json.js";

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function curl({ path, body }) {
  const lines = [
    `curl ${shellWord(new URL(path, ROOT).href)}`,
    apiKey() && '-H "Authorization: Bearer $OPSERVE_API_KEY"',
    "-H 'Content-Type: application/json'",
    `--data-raw ${shellWord(inline(parse(body)) ?? body)}`,
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}

const isFlag = (value) => typeof value === "boolean";
const isCollection = (value) => Array.isArray(value) || (isRecord(value) && typeof value.dtype !== "string");

/** The fields that the client's methods take as keywords, each with the values that it sends unchanged. */
export const GRADIENT_FIELDS = {
  output_grads: isCollection,
  wrt: Array.isArray,
  jacobian: isFlag,
  hessian: (value) => typeof value === "string",
  per_sample: isFlag,
  gradients_only: isFlag,
};
const TANGENT_FIELDS = {
  tangents: (value) => isCollection(value) && Object.values(value).some((tangent) => tangent !== null),
  stacked: isFlag,
};
const TARGET_FIELDS = {
  op: { num_outputs: () => true },
  model: { outputs: Array.isArray, stop_gradients: Array.isArray },
};

const METHOD_FIELDS = {
  jvp: TANGENT_FIELDS,
  gradient: { ...GRADIENT_FIELDS, ...TANGENT_FIELDS },
  plan: { ...GRADIENT_FIELDS, ...TANGENT_FIELDS },
};

const CONSTANTS = new Map([
  [true, "True"],
  [false, "False"],
  [null, "None"],
]);
const NON_FINITE = new Map([
  ["NaN", "np.nan"],
  ["Infinity", "np.inf"],
  ["-Infinity", "-np.inf"],
]);
const LARGEST = { float16: 65504, float32: 3.4e38, float64: Number.MAX_VALUE };
const RESERVED = `False None True and as assert async await break class continue def del elif else except finally for
  from global if import in is lambda nonlocal not or pass raise return try while with yield`.split(/\s+/);

const isWhole = (value) => value instanceof Numeral && /^-?\d+$/.test(value.text);

/** The value in Python. `special` may give the text of any part of it. */
function literal(value, special = arrayText) {
  const own = special(value);
  if (own) return own;
  if (Array.isArray(value)) return `[${value.map((item) => literal(item, special)).join(", ")}]`;
  if (isRecord(value)) {
    const items = Object.entries(value).map(([key, item]) => `${inline(key)}: ${literal(item, special)}`);
    return `{${items.join(", ")}}`;
  }
  // Python's integers have no -0, and msgpack's end at 64 bits.
  if (isWhole(value) && (value.text === "-0" || BigInt(value.text) >= 2n ** 64n || BigInt(value.text) < -(2n ** 63n)))
    return `${value}.0`;
  return CONSTANTS.get(value) ?? inline(value);
}

function fits(element, dtype) {
  if (dtype === "bool") return isFlag(element);
  const [, unsigned, bits] = dtype.match(/^(u?)int(8|16|32|64)$/) ?? [];
  if (!bits) return NON_FINITE.has(element) || (element instanceof Numeral && Math.abs(element) <= LARGEST[dtype]);
  const wrapped = unsigned ? BigInt.asUintN : BigInt.asIntN;
  return isWhole(element) && wrapped(bits, BigInt(element.text)) === BigInt(element.text);
}

/** The shape of nested lists, or null if they are ragged. */
function shapeOf(data) {
  if (!Array.isArray(data)) return [];
  const [first = [], ...others] = data.map(shapeOf);
  return first && others.every((shape) => shape && `${shape}` === `${first}`) ? [data.length, ...first] : null;
}

/** Whether NumPy reads the tensor as the service does. Any other is left as a dict, which the client passes on. */
function isArray({ dtype, shape, data, ...others }) {
  if (typeof dtype !== "string" || !/^(bool|u?int(8|16|32|64)|float(16|32|64))$/.test(dtype)) return false;
  const [nested, elements] = [shapeOf(data), [data].flat(Infinity)];
  if (Object.keys(others).length || !nested || !elements.every((element) => fits(element, dtype))) return false;
  if (shape == null) return true;
  if (!Array.isArray(shape) || !shape.every((size) => fits(size, "uint32"))) return false;
  if (nested.length > 1) return `${shape}` === `${nested}`;
  return shape.reduce((all, size) => all * size, 1) === elements.length;
}

function arrayText(value) {
  if (!isRecord(value) || !isArray(value)) return null;
  const { data, dtype, shape } = value;
  const elements = literal(data, (element) => NON_FINITE.get(element));
  return `np.array(${elements}, ${inline(dtype)})${shape ? `.reshape(${literal(shape)})` : ""}`;
}

const keyword = ([key, value]) =>
  /^[a-z]\w*$/i.test(key) && !RESERVED.includes(key) ? `${key}=${literal(value)}` : `**${literal({ [key]: value })}`;

/** The arguments of the client's own method for this request, or null if that would send another request. */
function methodArguments(kind, target, method, { inputs, encoding, ...fields }) {
  const taken = { ...TARGET_FIELDS[kind], ...METHOD_FIELDS[method] };
  const isTaken = (field) => Object.hasOwn(taken, field);
  const attrs = (kind === "op" ? fields.attrs : null) ?? {};
  if (kind === "op") delete fields.attrs;
  if (!isCollection((inputs ??= [])) || !isRecord(attrs) || Object.keys(attrs).some(isTaken)) return null;
  if (!Object.entries(fields).every(([field, value]) => isTaken(field) && (value === null || taken[field](value))))
    return null;
  // The client takes a lone dict for the inputs by name, so a lone tensor that stays a dict needs its name.
  if (Array.isArray(inputs) && inputs.length === 1 && isRecord(inputs[0]) && !isArray(inputs[0])) {
    const [port] = target.inputs;
    if (!port) return null;
    inputs = { [port.variadic ? `${port.name}_0` : port.name]: inputs[0] };
  }
  const positional = Array.isArray(inputs) ? inputs : [inputs];
  return [...positional.map((value) => literal(value)), ...Object.entries({ ...attrs, ...fields }).map(keyword)];
}

export function python({ kind, target, verb, path, body }) {
  const request = parse(body);
  if (!isRecord(request)) return "# The request is not a JSON object.";
  const own = verb === "run" && request.tangents ? "jvp" : verb;
  const values = methodArguments(kind, target, own, request);
  const method = values ? `${kind}(${inline(target.name)})${own === "run" ? "" : `.${own}`}` : "post";
  const key = apiKey() ? ', api_key=os.environ["OPSERVE_API_KEY"]' : "";
  const lines = (values ?? [inline(`/${path}`), literal(request, () => null)]).map((value) => `        ${value},`);
  return [
    ...(key ? ["import os", ""] : []),
    ...(lines.some((line) => line.includes("np.array(")) ? ["import numpy as np"] : []),
    "from opserve import Client",
    "",
    `with Client(${inline(ROOT.href.slice(0, -1))}${key}) as client:`,
    `    result = client.${method}(`,
    ...lines,
    "    )",
    "print(result)",
  ].join("\n");
}
