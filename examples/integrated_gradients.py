"""How much each token adds to one score of a text model, by integrated gradients on its embeddings.

The server needs --expose-internals.

python integrated_gradients.py                      (the model from make_models.py)
python integrated_gradients.py --model bert --embeddings /embeddings/word_embeddings/Gather_output_0 101 2204 102
"""

import argparse
import os

import numpy as np

from opserve import Client, OpserveError

# The vocabulary of the model from make_models.py.
WORDS = ["the", "film", "was", "not", "good", "bad"]


def attribute(client: Client, name: str, embeddings: str, tokens: list[int], label: int, steps: int) -> np.ndarray:
    """The tokens' shares, which add up to the score less that of embeddings of zeros."""
    model = client.model(name)
    description = model.describe()
    output = description["outputs"][0]["name"]

    def inputs(rows: int) -> dict[str, np.ndarray]:
        ids = np.tile(tokens, (rows, 1))
        usual = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return {port["name"]: usual.get(port["name"], ids).astype(port["dtype"]) for port in description["inputs"]}

    found = model.run(inputs(1), outputs=[embeddings, output])
    actual, seed = found[embeddings], np.zeros((steps, *found[output].shape[1:]), found[output].dtype)
    seed.reshape(steps, -1)[:, label] = 1

    # Every point of the path from zeros to the embeddings is one row of a batch, so one request gives all the slopes.
    points, weights = np.polynomial.legendre.leggauss(steps)
    path = ((points[:, None, None] + 1) / 2 * actual).astype(actual.dtype)
    result = model.gradient(inputs(steps) | {embeddings: path}, output_grads={output: seed}, wrt=[embeddings])
    shares = np.einsum("s,std,td->t", weights / 2, result.gradients[embeddings], actual[0])

    baseline = model.run(inputs(1) | {embeddings: np.zeros_like(actual)})[output]
    print(f"The score is {found[output].flat[label] - baseline.flat[label]:.4f} above the baseline's.")
    print(f"The shares add up to {shares.sum():.4f}.")
    return shares


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("tokens", nargs="*", type=int, help="the ids of a text's tokens")
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--model", default="sentiment")
parser.add_argument("--embeddings", default="embeddings", help="an inner value; the model's description lists them")
parser.add_argument("--label", type=int, default=0, help="the element of the first output to explain")
parser.add_argument("--steps", type=int, default=32)
options = parser.parse_args()

text = ["the", "film", "was", "not", "bad"]
tokens = options.tokens or [WORDS.index(word) for word in text]
try:
    with Client(options.url, api_key=os.environ.get("OPSERVE_API_KEY")) as client:
        shares = attribute(client, options.model, options.embeddings, tokens, options.label, options.steps)
except OpserveError as error:
    raise SystemExit(error) from None
for token, share in zip(options.tokens or text, shares, strict=True):
    print(f"{token:>8} {share:+.4f}")
