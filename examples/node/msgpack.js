// A gradient over msgpack, the fastest format: npm install, then node msgpack.js [URL]
import { decode, encode } from "@msgpack/msgpack";

const url = process.argv[2] ?? "http://127.0.0.1:8000";

function toTensor(floats, shape) {
  return { dtype: "float32", shape, data: new Uint8Array(floats.buffer, floats.byteOffset, floats.byteLength) };
}

function toFloats(tensor) {
  // The data lies in the reply at any offset, and floats need a multiple of 4. The constructor makes a copy.
  return new Float32Array(new Uint8Array(tensor.data).buffer);
}

const response = await fetch(`${url}/v1/ops/Tanh/gradient`, {
  method: "POST",
  headers: { "Content-Type": "application/msgpack", Authorization: `Bearer ${process.env.OPSERVE_API_KEY ?? ""}` },
  body: encode({ inputs: [toTensor(Float32Array.of(-1, 0, 0.5, 2), [2, 2])] }),
});
// An error is always JSON.
if (!response.ok) throw new Error((await response.json()).detail);
const reply = decode(await response.arrayBuffer());

console.log(JSON.stringify({ y: [...toFloats(reply.outputs[0])], dx: [...toFloats(reply.gradients[0])] }));
