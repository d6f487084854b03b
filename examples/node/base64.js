// A gradient over JSON, with no dependencies: node base64.js [URL]
const url = process.argv[2] ?? "http://127.0.0.1:8000";

function toTensor(floats, shape) {
  const bytes = Buffer.from(floats.buffer, floats.byteOffset, floats.byteLength);
  return { dtype: "float32", shape, data: bytes.toString("base64") };
}

function toFloats(tensor) {
  // A small Buffer is a slice of a shared pool, so the bytes are copied before they are viewed as floats.
  return new Float32Array(new Uint8Array(Buffer.from(tensor.data, "base64")).buffer);
}

const response = await fetch(`${url}/v1/ops/Tanh/gradient`, {
  method: "POST",
  headers: { "Content-Type": "application/json", Authorization: `Bearer ${process.env.OPSERVE_API_KEY ?? ""}` },
  body: JSON.stringify({ inputs: [toTensor(Float32Array.of(-1, 0, 0.5, 2), [2, 2])] }),
});
const reply = await response.json();
if (!response.ok) throw new Error(reply.detail);

console.log(JSON.stringify({ y: [...toFloats(reply.outputs[0])], dx: [...toFloats(reply.gradients[0])] }));
