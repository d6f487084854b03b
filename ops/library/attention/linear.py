"""Attention as a recurrence, whose state is one matrix for each head."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from ops import Draw, DType, Expression, Lazy, Node, Sample, Shape, Spec, Symbol, composite, require
from ops.control.body import scratch_trace
from ops.control.scan import Rounds
from ops.core.gradient import reshaped
from ops.core.spec import require_shape
from ops.library.attention.heads import heads_shape
from opserve.dtypes import FLOATS


class Sizes(NamedTuple):
    batch: int
    length: int
    heads: int
    """Of the state."""
    readers: int
    """How many query heads read each of those."""
    key: int
    value: int

    @property
    def state(self) -> Shape:
        return self.batch, self.heads, self.key, self.value


def _sizes(q: Spec | Symbol, v: Spec | Symbol, q_num_heads: int, kv_num_heads: int, v_num_heads: int) -> Sizes:
    batch, _, length, key = heads_shape(q, q_num_heads, "query", "q_num_heads")
    _, heads, _, value = heads_shape(
        v, v_num_heads or kv_num_heads, "value", "v_num_heads" if v_num_heads else "kv_num_heads"
    )
    return Sizes(batch, length, heads, 1 if v_num_heads else q_num_heads // heads, key, value)


def _shapes(*inputs: Any, q_num_heads: int, kv_num_heads: int, v_num_heads: int, update_rule: str) -> list[Shape]:
    q, k, v, past, decay, beta = inputs
    require(q.ndim == v.ndim == 3, "query", "needs query and value to be (batch, length, heads · size).")
    sizes = _sizes(q, v, q_num_heads, kv_num_heads, v_num_heads)
    fits = kv_num_heads > 0 and (v_num_heads or q_num_heads) % kv_num_heads == 0
    message = "needs kv_num_heads to divide q_num_heads or, with v_num_heads, to equal it and divide that."
    require(fits and (not v_num_heads or q_num_heads == kv_num_heads), "kv_num_heads", message)
    require(sizes.key and sizes.value, "query", "needs heads that are not empty.")
    tokens = q.shape[:2]
    require_shape(k, (*tokens, kv_num_heads * sizes.key), "key")
    require_shape(v, (*tokens, v.shape[2]), "value")
    if past is not None:
        require_shape(past, sizes.state, "past_state")
    for name, x, rule, other in (("decay", decay, "gated", sizes.heads * sizes.key), ("beta", beta, "delta", 1)):
        message = f"takes {name} with an update_rule that is {rule}, and with no other."
        require((x is not None) == (rule in update_rule), name, message, "invalid_attribute")
        shapes = [(*tokens, sizes.heads), (*tokens, other)]
        require(
            x is None or x.shape in shapes,
            name,
            f"needs {name} to have the shape {' or '.join(map(str, map(list, shapes)))}.",
        )
    return [(*tokens, sizes.heads * sizes.readers * sizes.value), sizes.state, (*tokens, *sizes.state[1:])]


def _samples(draw: Draw) -> Sample:
    tokens, shared, more = (draw.integer(1, 2), draw.size()), draw.integer(1, 2), draw.integer(1, 2)
    queries, heads, own = draw.choice((shared * more, shared, 0), (shared, shared * more, shared * more))
    rule = draw.choice("linear", "gated", "delta", "gated_delta")
    return Sample(
        *[draw.floats((*tokens, width), -1, 1) for width in (2 * queries, 2 * shared, 3 * heads)],
        draw.choice(None, draw.floats((tokens[0], heads, 2, 3))),
        draw.floats((*tokens, heads * draw.integer(1, 2)), -1, 0) if "gated" in rule else None,
        draw.floats((*tokens, draw.choice(1, heads)), 0, 1) if "delta" in rule else None,
        output_count=draw.integer(2, 3),
        q_num_heads=queries,
        kv_num_heads=shared,
        v_num_heads=own,
        update_rule=rule,
    )


def _scanned(
    initial: Expression, stacks: dict[str, tuple[Lazy, Shape]], sizes: Sizes, dtype: DType, keeps: bool
) -> list[Lazy]:
    """The last state, each token's result and, if it `keeps` them, each token's state. Vectors are rows."""
    trace = scratch_trace()
    apply, rounds = trace.apply, Rounds[Expression](trace, sizes.length)
    before = state = trace.placeholder(Spec(dtype, sizes.state), chained=False)
    own = {name: trace.placeholder(Spec(dtype, shape), chained=False) for name, (_, shape) in stacks.items()}
    rounds.stacks = {own[name]: term for name, (term, _) in stacks.items()}
    written = own["value"]
    if "decay" in own:
        state = apply("Mul", state, own["decay"])
    if "beta" in own:
        written = apply("Mul", own["beta"], apply("Sub", written, apply("MatMul", own["key"], state)))
    state = apply("Add", state, apply("Mul", trace.reshaped(own["key"], (*sizes.state[:3], 1)), written))
    rounds.initial[before], rounds.following[before] = initial, state
    return rounds.terms([before], [apply("MatMul", own["query"], state), *[state] * keeps])


@composite(
    "LinearAttention(query, key, value, past_state?: S, decay?, beta?) -> output, present_state: S, states?: S",
    types={"S": FLOATS},
    onnx=True,
    shape=_shapes,
    dtype=lambda q, *_: q.dtype,
    example=Sample(
        [[[1.0], [2.0]]], [[[1.0], [1.0]]], [[[3.0], [4.0]]], q_num_heads=1, kv_num_heads=1, update_rule="linear"
    ),
    samples=_samples,
    large=lambda draw: Sample(
        *[draw.floats((2, 128, 256)) for _ in range(3)], q_num_heads=8, kv_num_heads=8, update_rule="linear"
    ),
)
def linear_attention(
    *inputs: Any,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    v_num_heads: int = 0,
    output_count: int,
) -> list[Expression]:
    """For each token in turn, adds key ⊗ value to a state S, and gives scale · queryᵀ S.

    query: The queries, as (batch, length, heads · size).
    key: The keys, likewise.
    value: The values, likewise. The state has their heads.
    past_state: The state before the first token, as (batch, heads, key size, value size). By default zeros.
    decay: For the gated rules: S is first multiplied by exp(decay), with one number for each head or each key element.
    beta: For the delta rules: the value becomes beta · (value − Sᵀ key), with one number for each head or for all.
    output: The results, as (batch, length, heads · value size).
    present_state: The state after the last token.
    states: The state after each token, along axis 1.
    q_num_heads: The number of heads of query.
    kv_num_heads: The number of heads of key, and by default of value.
    chunk_size: Has no effect.
    scale: The factor of the results, or 0 for 1 / √(key size).
    update_rule: Whether decay, beta, both or neither take part.
    v_num_heads: If not 0, the number of heads of value. Several then share each head of query and key.
    """
    q, k, v, past, decay, beta = inputs
    batch, length, heads, readers, key, value = sizes = _sizes(q, v, q_num_heads, kv_num_heads, v_num_heads)
    dtype = q.dtype if past is None else np.promote_types(q.dtype, past.dtype)

    def by_token(x: Lazy, count: int, *each: int) -> tuple[Lazy, Shape]:
        """With the tokens first, and each of its `count` heads repeated for the heads of the state that share it."""
        stack = reshaped(Node("Transpose", Node("Cast", x, to=dtype), perm=[1, 0, 2]), (length, batch, count, 1, *each))
        repeated = Node("Expand", stack, (length, batch, count, heads // count, *each))
        return reshaped(repeated, (length, batch, heads, *each)), (batch, heads, *each)

    stacks = {
        "query": by_token(q * (scale or 1 / math.sqrt(key)), kv_num_heads, readers, key),
        "key": by_token(k, kv_num_heads, 1, key),
        "value": by_token(v, heads, 1, value),
    }
    if decay is not None:
        stacks["decay"] = by_token(Node("Exp", decay), heads, decay.shape[2] // heads, 1)
    if beta is not None:
        stacks["beta"] = by_token(beta, beta.shape[2], 1, 1)
    initial = np.broadcast_to(np.zeros((), dtype), sizes.state) if past is None else Node("Cast", past, to=dtype)
    if not length:
        return [reshaped(q, (batch, 0, heads * readers * value)), initial, reshaped(q, (batch, 0, *sizes.state[1:]))]
    last, *kept = _scanned(initial, stacks, sizes, dtype, output_count > 2)
    results, *states = (Node("Transpose", x, perm=[1, 0, 2, 3, 4]) for x in kept)
    return [reshaped(results, (batch, length, heads * readers * value)), last, *states]
