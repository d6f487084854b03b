// A call as a shell command or a Python program. Neither holds the key: they read it from OPSERVE_API_KEY.

import { ROOT, apiKey } from "./api.js";
import { inline, isRecord, parse } from "./json.js";

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function curl({ path, body }) {
  const lines = [
    `curl ${shellWord(new URL(path, ROOT).href)}`,
    apiKey() && '-H "Authorization: Bearer $OPSERVE_API_KEY"',
    "-H 'Content-Type: application/json'",
    `-d ${shellWord(inline(parse(body)) ?? body)}`,
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}

const CONSTANTS = new Map([
  [true, "True"],
  [false, "False"],
  [null, "None"],
  ["NaN", "np.nan"],
  ["Infinity", "np.inf"],
  ["-Infinity", "-np.inf"],
]);

function literal(value) {
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (!isRecord(value)) return CONSTANTS.get(value) ?? inline(value);
  if (typeof value.dtype === "string") return array(value);
  return `{${Object.entries(value)
    .map(([key, item]) => `${inline(key)}: ${literal(item)}`)
    .join(", ")}}`;
}

function array(tensor) {
  const { dtype, shape, data } = tensor;
  const isBytes = typeof data === "string" && !CONSTANTS.has(data);
  // The client passes a tensor in the wire's form on as it is.
  if (isBytes || data == null || !/^(bool|u?int\d+|b?float\d+)$/.test(dtype)) return inline(tensor);
  return `np.array(${literal(data)}, ${inline(dtype)})${shape ? `.reshape(${literal(shape)})` : ""}`;
}

export function python({ kind, name, verb, body }) {
  const request = parse(body);
  if (!isRecord(request)) return "# The request is not a JSON object.";
  const { inputs, attrs, encoding, ...fields } = request;
  const keyword = ([key, value]) =>
    /^[a-z]\w*$/i.test(key) ? `${key}=${literal(value)}` : `**${literal({ [key]: value })}`;
  const values = [
    ...(Array.isArray(inputs) ? inputs : [inputs ?? {}]).map(literal),
    ...Object.entries({ ...attrs, ...fields }).map(keyword),
  ];
  const key = apiKey() ? ', api_key=os.environ["OPSERVE_API_KEY"]' : "";
  return [
    ...(key ? ["import os", ""] : []),
    "import numpy as np",
    "from opserve import Client",
    "",
    `with Client(${inline(ROOT.href.slice(0, -1))}${key}) as client:`,
    `    result = client.${kind}(${inline(name)})${verb === "run" ? "" : `.${verb}`}(`,
    ...values.map((value) => `        ${value},`),
    "    )",
    "print(result)",
  ].join("\n");
}
