// Curves as SVG, with a cursor that follows the pointer or the arrow keys.

import { fill, h, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [560, 290, 44, 548, 8, 266];

const short = (value, digits) => {
  const rounded = Number(value.toPrecision(digits));
  return rounded && (Math.abs(rounded) >= 1e5 || Math.abs(rounded) < 1e-3) ? rounded.toExponential() : String(rounded);
};

function ticks(low, high) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 8));
  const step = power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= 8.5);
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

export function chart(name, xs, curves) {
  const [low, high] = extent(curves);
  const toX = (x) => LEFT + ((x - xs[0]) / (xs.at(-1) - xs[0])) * (RIGHT - LEFT);
  const toY = (y) => Math.max(-1e4, Math.min(1e4, BOTTOM - ((y - low) / (high - low)) * (BOTTOM - TOP)));
  const outline = (ys) =>
    ys.map((y, k) => {
      if (!Number.isFinite(y)) return "";
      const joins = Number.isFinite(ys[k - 1]) && !jumps(ys, k, high - low);
      return `${joins ? "L" : "M"}${toX(xs[k]).toFixed(1)} ${toY(y).toFixed(1)}`;
    });
  const line = (x1, y1, x2, y2, kind) => svg("line", { x1, y1, x2, y2, class: kind });
  const grid = [
    ticks(xs[0], xs.at(-1)).map((x) => [
      line(toX(x), TOP, toX(x), BOTTOM, x ? "grid" : "axis"),
      svg("text", { x: toX(x), y: BOTTOM + 17, "text-anchor": "middle" }, short(x, 6)),
    ]),
    ticks(low, high).map((y) => [
      line(LEFT, toY(y), RIGHT, toY(y), y ? "grid" : "axis"),
      svg("text", { x: LEFT - 7, y: toY(y) + 4, "text-anchor": "end" }, short(y, 6)),
    ]),
  ];

  const [cursor, readout] = [svg("g"), h("figcaption")];
  let position;
  const moveTo = (index) => {
    position = Math.max(0, Math.min(xs.length - 1, Math.round(index)));
    const cx = toX(xs[position]);
    const dot = ({ kind, ys }) =>
      Number.isFinite(ys[position]) && svg("circle", { cx, cy: toY(ys[position]), r: 4, class: kind });
    const reading = (kind, label, value) => h("span", { class: kind }, `${label} = ${short(value, 5)}`);
    fill(cursor, line(cx, TOP, cx, BOTTOM, "cursor"), curves.map(dot));
    fill(
      readout,
      reading("at", name, xs[position]),
      curves.map(({ kind, label, ys }) => reading(kind, label, ys[position])),
    );
  };
  const onpointermove = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    moveTo(((((clientX - left) / width) * WIDTH - LEFT) / (RIGHT - LEFT)) * (xs.length - 1));
  };
  const onkeydown = ({ key }) => moveTo(position + ({ ArrowLeft: -5, ArrowRight: 5 }[key] ?? 0));
  moveTo((xs.length - 1) * 0.625);

  const area = `${LEFT} ${TOP} ${RIGHT - LEFT} ${BOTTOM - TOP}`;
  const paths = curves.map(({ kind, ys }) => svg("path", { class: kind, d: outline(ys).join("") }));
  const label = `${curves.map((curve) => curve.label).join(" and ")} against ${name}. The arrow keys read off values.`;
  return h(
    "figure",
    {},
    svg(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label, tabindex: 0, onpointermove, onkeydown },
      grid,
      // An inner svg clips what it holds.
      svg("svg", { x: LEFT, y: TOP, width: RIGHT - LEFT, height: BOTTOM - TOP, viewBox: area }, paths, cursor),
    ),
    readout,
  );
}
