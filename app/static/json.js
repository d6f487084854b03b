// JSON whose numbers keep their text, since JavaScript's own would round an int64 and lose the sign of -0.0.

export class Numeral {
  constructor(text) {
    this.text = text;
  }

  toString() {
    return this.text;
  }
}

const TEXT_OR_NON_FINITE = /"[^"\\]*(?:\\.[^"\\]*)*"|(NaN|-?Infinity)/g;

/** The value, or undefined if the text is not JSON. Like the service, it reads a bare NaN or Infinity as if quoted. */
export function parse(written) {
  const text = written.replace(TEXT_OR_NON_FINITE, (match, bare) => (bare ? `"${bare}"` : match));
  try {
    return JSON.parse(text, (_, value, { source }) => (typeof value === "number" ? new Numeral(source) : value));
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
  }
}

export const isRecord = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;

export function inline(value) {
  if (Array.isArray(value)) return `[${value.map(inline).join(", ")}]`;
  if (isRecord(value))
    return `{${Object.entries(value)
      .map(([key, item]) => `${inline(key)}: ${inline(item)}`)
      .join(", ")}}`;
  return value instanceof Numeral ? value.text : JSON.stringify(value);
}

/** Text with each list or object on one line where it fits. */
export function format(value, indent = "", used = 0) {
  const text = inline(value);
  const nests =
    isRecord(value) || (Array.isArray(value) && value.some((item) => Array.isArray(item) || isRecord(item)));
  if (!nests || (indent && indent.length + used + text.length <= 62)) return text;
  const lines = Object.entries(value).map(([key, item]) => {
    const label = isRecord(value) ? `${inline(key)}: ` : "";
    return `${indent}  ${label}${format(item, `${indent}  `, label.length)}`;
  });
  return `${text[0]}\n${lines.join(",\n")}\n${indent}${text.at(-1)}`;
}
