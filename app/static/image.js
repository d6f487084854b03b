// A picture from the user's disk as a model's input.

import { Numeral } from "./json.js";

const FREE_SIDE = 128;
const ARRAYS = { float32: Float32Array, float64: Float64Array };

const channelAxis = (shape) => [1, 3].find((axis) => shape[axis] === 1 || shape[axis] === 3);

/** The input that a picture fits: a batch of grey or RGB pictures, with the channels before the pixels or after. */
export const imageInput = ({ inputs }) =>
  inputs.find(({ dtype, shape }) => dtype in ARRAYS && shape?.length === 4 && channelAxis(shape));

/** The tensor, from 0 to 1, in the size that the input declares. A free size keeps the picture's proportions. */
export async function imageTensor(file, { dtype, shape: declared }) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser reads.`);
  });
  const axis = channelAxis(declared);
  const shrink = Math.min(1, FREE_SIDE / Math.max(bitmap.width, bitmap.height));
  const free = [bitmap.height, bitmap.width].map((side) => Math.ceil(side * shrink));
  const usual = axis === 1 ? [1, 0, ...free] : [1, ...free, 0];
  const shape = declared.map((size, k) => (typeof size === "number" ? size : usual[k]));
  const [channels, [height, width]] = [shape[axis], axis === 1 ? shape.slice(2) : shape.slice(1)];
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.drawImage(bitmap, 0, 0, width, height);
  const { data } = context.getImageData(0, 0, width, height);
  const pixels = height * width;
  const values = ARRAYS[dtype].from({ length: shape[0] * channels * pixels }, (_, k) => {
    const [pixel, channel] = axis === 1 ? [k, Math.floor(k / pixels)] : [Math.floor(k / channels), k];
    const at = 4 * (pixel % pixels);
    return (channels === 3 ? data[at + (channel % 3)] : (data[at] + data[at + 1] + data[at + 2]) / 3) / 255;
  });
  const bytes = Array.from(new Uint8Array(values.buffer), (byte) => String.fromCharCode(byte)).join("");
  return { dtype, shape: shape.map((size) => new Numeral(String(size))), data: btoa(bytes) };
}
