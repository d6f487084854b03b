// Curves as SVG, with a cursor that follows the pointer or the arrow keys.

import { fill, h, svg } from "./dom.js";

// In pixels. The labels are set in a monospaced font, so their lengths give their widths.
const [TOP, BELOW, GAP, CHARACTER] = [8, 24, 7, 7.3];

export const short = (value, digits) => {
  const rounded = Number(value.toPrecision(digits));
  return rounded && (Math.abs(rounded) >= 1e5 || Math.abs(rounded) < 1e-3) ? rounded.toExponential() : String(rounded);
};

const tickText = (value) => short(value, 14);
const widest = (values) => CHARACTER * Math.max(0, ...values.map((value) => tickText(value).length));

/** Round numbers that divide the range into at most about `parts`. */
function ticks(low, high, parts) {
  const power = 10 ** Math.floor(Math.log10((high - low) / parts));
  const step = power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= parts + 0.5);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, k) => (first + k) * step);
}

/** The range to show. It leaves out the few extreme values near a pole, which would flatten everything else. */
function extent(curves) {
  const bounds = curves.flatMap(({ ys }) => {
    const sorted = ys.filter(Number.isFinite).sort((a, b) => a - b);
    if (!sorted.length) return [];
    const [low, high] = [0.1, 0.9].map((share) => sorted[Math.floor(share * sorted.length)]);
    const reach = 1.5 * (high - low) || Infinity;
    return [Math.max(sorted[0], low - reach), Math.min(sorted.at(-1), high + reach)];
  });
  const [low, high] = [Math.max(Math.min(0, ...bounds), -1e300), Math.min(Math.max(0, ...bounds), 1e300)];
  const margin = 0.06 * (high - low) || 1;
  return [low - margin, high + margin];
}

/** Whether the curve jumps between points k - 1 and k: it moves far more than just before and just after. */
function jumps(ys, k, span) {
  const [before, step, after] = [k - 1, k, k + 1].map((at) => Math.abs(ys[at] - ys[at - 1]));
  const flips = ys[k] * ys[k - 1] < 0 && step > span;
  return flips || (step > span / 100 && step > 8 * Math.min(before, after) && Math.min(before, after) < span / 20);
}

/** The drawing at its size on the screen, so that its text is never scaled. Gives `moveTo(index)` and `indexAt(x)`. */
function draw(canvas, width, height, xs, curves) {
  const [low, high] = extent(curves);
  const [first, last] = [xs[0], xs.at(-1)];
  const yTicks = ticks(low, high, 8);
  const labelWidth = widest(ticks(first, last, 8));
  const left = Math.max(widest(yTicks) + GAP, labelWidth / 2) + 1;
  const [right, bottom] = [width - labelWidth / 2 - 1, height - BELOW];
  const xTicks = ticks(first, last, Math.max(1, Math.min(8, Math.floor((right - left) / (labelWidth + 3 * GAP)))));
  const toX = (x) => left + ((x - first) / (last - first)) * (right - left);
  const toY = (y) => Math.max(-1e4, Math.min(1e4, bottom - ((y - low) / (high - low)) * (bottom - TOP)));
  const outline = (ys) =>
    ys.map((y, k) => {
      if (!Number.isFinite(y)) return "";
      const joins = Number.isFinite(ys[k - 1]) && !jumps(ys, k, high - low);
      return `${joins ? "L" : "M"}${toX(xs[k]).toFixed(1)} ${toY(y).toFixed(1)}`;
    });
  const line = (x1, y1, x2, y2, kind) => svg("line", { x1, y1, x2, y2, class: kind });
  const grid = [
    xTicks.map((x) => [
      line(toX(x), TOP, toX(x), bottom, x ? "grid" : "axis"),
      svg("text", { x: toX(x), y: bottom + 17, "text-anchor": "middle" }, tickText(x)),
    ]),
    yTicks.map((y) => [
      line(left, toY(y), right, toY(y), y ? "grid" : "axis"),
      svg("text", { x: left - GAP, y: toY(y) + 4, "text-anchor": "end" }, tickText(y)),
    ]),
  ];
  const area = { x: left, y: TOP, width: right - left, height: bottom - TOP };
  const paths = curves.map(({ kind, ys }) => svg("path", { class: kind, d: outline(ys).join("") }));
  const cursor = svg("g");
  // An inner svg clips what it holds.
  fill(canvas, grid, svg("svg", { ...area, viewBox: Object.values(area).join(" ") }, paths, cursor));

  const moveTo = (index) => {
    const cx = toX(xs[index]);
    const dot = ({ kind, ys }) =>
      Number.isFinite(ys[index]) && svg("circle", { cx, cy: toY(ys[index]), r: 4, class: kind });
    fill(cursor, line(cx, TOP, cx, bottom, "cursor"), curves.map(dot));
  };
  return { moveTo, indexAt: (x) => ((x - left) / (right - left)) * (xs.length - 1) };
}

export function chart(name, xs, curves) {
  const readout = h("figcaption");
  let [drawing, position] = [null, (xs.length - 1) * 0.625];
  const moveTo = (index) => {
    position = Math.max(0, Math.min(xs.length - 1, Math.round(index)));
    drawing?.moveTo(position);
    const reading = (kind, label, value) => h("span", { class: kind }, `${label} = ${short(value, 5)}`);
    fill(
      readout,
      reading("at", name, xs[position]),
      curves.map(({ kind, label, ys }) => reading(kind, label, ys[position])),
    );
  };
  const point = ({ clientX }) => drawing && moveTo(drawing.indexAt(clientX - canvas.getBoundingClientRect().left));
  const onkeydown = ({ key }) => moveTo(position + ({ ArrowLeft: -5, ArrowRight: 5 }[key] ?? 0));
  const label = `${curves.map((curve) => curve.label).join(" and ")} against ${name}. The arrow keys read off values.`;
  const handlers = { onpointermove: point, onpointerdown: point, onkeydown };
  const canvas = svg("svg", { role: "img", "aria-label": label, tabindex: 0, ...handlers });
  const frame = h("div", { class: "frame" }, canvas);
  const observer = new ResizeObserver(([{ contentRect }]) => {
    if (!contentRect.width) return observer.disconnect();
    drawing = draw(canvas, contentRect.width, contentRect.height, xs, curves);
    drawing.moveTo(position);
  });
  observer.observe(frame);
  moveTo(position);
  return h("figure", {}, frame, readout);
}
