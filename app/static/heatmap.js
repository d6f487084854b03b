// A Jacobian, a Hessian or an image's gradient as colours, with a cell that follows the pointer or the arrow keys.

import { short } from "./chart.js";
import { fill, h } from "./dom.js";

// As in explorer.css. Strength is opacity, so zero is the page's own colour, light or dark.
const [NEGATIVE, POSITIVE, NOT_FINITE] = [
  [66, 99, 235],
  [232, 89, 12],
  [174, 62, 201],
];
const MOST_PIXELS = 256;
const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

const sizeOf = (shape) => shape.reduce((all, size) => all * size, 1);
const stronger = (a, b) => (Math.abs(b) > Math.abs(a) || Number.isNaN(b) ? b : a);

/** The tensor as a matrix with as many rows as `first` has elements, or else with its last axis across. */
function matrix(shape, first, about) {
  const rows = sizeOf(first ? first.shape.map(Number) : shape.slice(0, -1));
  const columns = sizeOf(shape) / rows;
  return { rows, columns, about, cell: (values, row, column) => values[row * columns + column] };
}

/** The first picture in the tensor, whose channels may come before its pixels or after. */
function picture(shape) {
  if (shape.length < 2 || shape.length > 4 || (shape.length === 2 && Math.min(...shape) < 8)) return null;
  const [a, b, c] = [1, ...shape].slice(-3);
  const channelsLast = c <= 4 && Math.min(a, b) > 4;
  const [channels, rows, columns] = channelsLast ? [c, a, b] : [a, b, c];
  if (Math.min(rows, columns) < 2) return null;
  const [pixelStep, channelStep] = channelsLast ? [channels, 1] : [1, rows * columns];
  const cell = (values, row, column) => {
    const start = (row * columns + column) * pixelStep;
    return Array.from({ length: channels }, (_, k) => values[start + k * channelStep]).reduce(stronger);
  };
  const which = shape.length === 4 && shape[0] > 1 ? `The first of ${shape[0]} samples. ` : "";
  return { rows, columns, cell, about: which + (channels > 1 ? `The strongest of ${channels} channels.` : "") };
}

/** How to lay out tensor `index` of a reply's field, or null if it is no matrix and no picture. */
function layoutOf(request, reply, field, index) {
  const shape = reply[field][index].shape.map(Number);
  if (sizeOf(shape) < 2 || field === "outputs" || field === "tangents") return null;
  if (field === "gradients" && request.jacobian)
    return matrix(shape, reply.outputs[0], "A row for each element of the output, a column for each of the input.");
  if (field !== "hessians" || request.hessian !== "full") return picture(shape);
  const first = reply.gradients[Math.floor(index / reply.gradients.length)];
  return matrix(shape, first, "Rows and columns are the inputs' elements.");
}

/** Where cells must share a pixel, the strongest shows, so that a thin diagonal is not lost. Gives the scale. */
function paint(canvas, { rows, columns, cell }, values) {
  const [height, width] = [Math.min(rows, MOST_PIXELS), Math.min(columns, MOST_PIXELS)];
  const pixels = new Float64Array(height * width);
  let scale = 0;
  for (let row = 0; row < rows; row++)
    for (let column = 0; column < columns; column++) {
      const value = cell(values, row, column);
      const at = Math.floor((row * height) / rows) * width + Math.floor((column * width) / columns);
      pixels[at] = stronger(pixels[at], value);
      if (Number.isFinite(value)) scale = Math.max(scale, Math.abs(value));
    }
  const image = new ImageData(width, height);
  pixels.forEach((value, at) => {
    const colour = value < 0 ? NEGATIVE : POSITIVE;
    image.data.set(Number.isFinite(value) ? [...colour, 255 * Math.abs(value / scale)] : [...NOT_FINITE, 255], 4 * at);
  });
  Object.assign(canvas, { width, height }).getContext("2d").putImageData(image, 0, 0);
  return scale;
}

export function heatMap(request, reply, field, index, label) {
  const { data } = reply[field][index];
  const layout = Array.isArray(data) && layoutOf(request, reply, field, index);
  if (!layout) return null;
  const { rows, columns, cell, about } = layout;
  const values = data.flat(Infinity).map(Number);
  const [readout, cursor] = [h("span", { class: "readout" }), h("div", { class: "cell" })];
  let position;
  const moveTo = (...wanted) => {
    const [row, column] = (position = wanted.map((at, k) => Math.max(0, Math.min([rows, columns][k] - 1, at))));
    const box = { top: row / rows, left: column / columns, height: 1 / rows, width: 1 / columns };
    for (const [side, share] of Object.entries(box)) cursor.style[side] = `${100 * share}%`;
    fill(readout, `[${row}, ${column}] = ${short(cell(values, row, column), 5)}`);
  };
  const point = ({ offsetX, offsetY, target }) =>
    moveTo(Math.floor((offsetY / target.clientHeight) * rows), Math.floor((offsetX / target.clientWidth) * columns));
  const onkeydown = (event) => {
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    moveTo(...position.map((at, k) => at + MOVES[event.key][k]));
  };
  const name = `Heat map of ${label}, ${rows} by ${columns}. The arrow keys read off values.`;
  const handlers = { onpointermove: point, onpointerdown: point, onkeydown };
  const canvas = h("canvas", { role: "img", "aria-label": name, tabindex: 0, ...handlers });
  const scale = paint(canvas, layout, values);
  const map = h("div", { class: "map" }, canvas, cursor);
  map.style.setProperty("--ratio", Math.max(1 / 4, Math.min(8, columns / rows)));
  map.style.setProperty("--columns", columns);
  moveTo(0, 0);
  const legend = h("span", { class: "legend" }, short(-scale, 3), h("i"), short(scale, 3));
  const odd = !values.every(Number.isFinite) && " Purple is infinite or NaN.";
  return h("div", { class: "heat" }, map, h("div", {}, readout, legend, h("span", { class: "note" }, about, odd)));
}
