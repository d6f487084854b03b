"""Scaled dot-product attention."""

import math
from typing import Any, Literal

from ops import Draw, Expression, Lazy, Node, Sample, Shape, Spec, Symbol, composite, require
from ops.core.gradient import reshaped
from ops.core.spec import require_shape
from ops.library.attention.heads import (
    Heads,
    all_of,
    bias_of,
    capped,
    check_heads,
    heads_shape,
    positions,
    require_broadcast,
    scores_of,
    total_length,
    weighted,
    within_window,
)
from opserve.dtypes import ALL, BOOL, BY_ONNX_NUMBER, FLOAT64, FLOATS


def _shapes(
    q: Spec,
    k: Spec,
    v: Spec,
    mask: Spec | None,
    past_key: Spec | None,
    past_value: Spec | None,
    lengths: Spec | None,
    **attrs: Any,
) -> list[Shape]:
    queries = heads_shape(q, attrs["q_num_heads"], "Q", "q_num_heads")
    keys, values = (heads_shape(x, attrs["kv_num_heads"], name, "kv_num_heads") for x, name in ((k, "K"), (v, "V")))
    check_heads(queries, keys, values)
    total = total_length(keys, past_key, "past_key")
    message = "needs past_key and past_value together, and of one length."
    paired = (past_key is None) == (past_value is None)
    require(paired and total_length(values, past_value, "past_value") == total, "past_value", message)
    batch, count, length, _ = queries
    if mask is not None and mask.ndim:
        require_broadcast(mask.shape, (batch, count, length, min(mask.shape[-1], total)), "attn_mask")
    if lengths is not None:
        require(past_key is None, "nonpad_kv_seqlen", "takes either nonpad_kv_seqlen or past_key.")
        require_shape(lengths, (batch,), "nonpad_kv_seqlen")
    for side in ("left_window_size", "right_window_size"):
        require(attrs[side] >= -1, side, f"needs {side} to be −1 or more.")
    is_float = BY_ONNX_NUMBER.get(attrs["softmax_precision"] or 1) in FLOATS
    require(is_float, "softmax_precision", "needs softmax_precision to be ONNX's number of a float type.")
    y = (batch, count, length, values[3]) if q.ndim == 4 else (batch, length, count * values[3])
    return [y, (*keys[:2], total, keys[3]), (*keys[:2], total, values[3]), (batch, count, length, total)]


def _samples(draw: Draw) -> Sample:
    batch, shared, queries, keys, size, past = draw.integer(1, 2), draw.integer(1, 2), *(draw.size() for _ in range(4))
    count, cache = shared * draw.integer(1, 2), draw.choice("none", "inside", "outside")
    shapes = [(batch, count, queries, size), (batch, shared, keys, size), (batch, shared, keys, 2)]
    attrs: dict[str, Any] = {"is_causal": draw.flag(), "softcap": draw.choice(0.0, 1.5)}
    attrs |= {"left_window_size": draw.choice(-1, -1, 1), "qk_matmul_output_mode": draw.choice(0, 1, 3)}
    pasts = [draw.floats((batch, shared, past, own)) if cache == "inside" else None for own in (size, 2)]
    lengths = draw.integers((batch,), 0, keys) if cache == "outside" else None
    masked = (*draw.broadcastable((batch, count, queries)), keys + past * (cache == "inside"))
    tensors = [draw.floats(shape) for shape in shapes]
    if draw.flag():
        tensors = [x.swapaxes(1, 2).reshape(batch, x.shape[2], x.shape[1] * x.shape[3]) for x in tensors]
        attrs |= {"q_num_heads": count, "kv_num_heads": shared}
    mask = draw.choice(None, draw.booleans(masked), draw.floats(masked))
    return Sample(*tensors, mask, *pasts, lengths, output_count=draw.choice(1, 1, 4), **attrs)


def _large(draw: Draw) -> Sample:
    return Sample(*[draw.floats((2, 12, 256, 64)) for _ in range(3)])


_EXAMPLE = Sample([[[[1.0, 0.0]]]], [[[[1.0, 0.0], [0.0, 1.0]]]], [[[[10.0], [20.0]]]])


def _whole_mask(mask: Symbol, total: int, q: Symbol) -> Lazy:
    """A mask that ends early hides the remaining keys."""
    is_boolean = mask.dtype == BOOL
    term = mask if is_boolean or mask.dtype == q.dtype else Node("Cast", mask, to=q.dtype)
    if not mask.ndim or mask.shape[-1] >= total:
        return term if mask.ndim else reshaped(term, (1,))
    return Node("Pad", term, [0, total - mask.shape[-1]], 0 if is_boolean else -math.inf, [-1])


@composite(
    "Attention(Q: T1, K: T1, V: T2, attn_mask?: U, past_key?: T1, past_value?: T2, nonpad_kv_seqlen?: int64)"
    " -> Y: T1, present_key?: T1, present_value?: T2, qk_matmul_output?: T1",
    types={"T1": FLOATS, "T2": FLOATS, "U": ALL},
    onnx=True,
    shape=_shapes,
    example=_EXAMPLE,
    samples=_samples,
    large=_large,
)
def attention(
    q: Symbol,
    k: Symbol,
    v: Symbol,
    mask: Symbol | None,
    past_key: Symbol | None,
    past_value: Symbol | None,
    lengths: Symbol | None,
    *,
    is_causal: bool = False,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> list[Expression]:
    """softmax(scale · Q Kᵀ + mask) V, for each head. A query that may see no key gives zeros.

    Q: The queries, as (batch, heads, length, size) or (batch, length, heads · size).
    K: The keys, in either form. With fewer heads than Q, each serves several neighbours.
    V: The values, with the heads and length of K.
    attn_mask: Booleans that say which keys a query sees, or numbers to add to the scores. It broadcasts to (batch,
        heads, queries, keys), except that keys past its last axis are hidden.
    past_key: Keys that come before K, as (batch, heads, length, size).
    past_value: Values that come before V.
    nonpad_kv_seqlen: For each sample, how many of the keys are not padding. The queries are the last of those.
    Y: The weighted values, in the form of Q.
    present_key: past_key followed by K.
    present_value: past_value followed by V.
    qk_matmul_output: The scores, at the stage that qk_matmul_output_mode names.
    is_causal: Whether a query sees no key after its own position.
    kv_num_heads: The number of heads of K and V, if they have 3 axes.
    q_num_heads: The number of heads of Q, if it has 3 axes.
    left_window_size: How many keys before its own position a query sees, or −1 for all.
    right_window_size: How many keys after its own position a query sees, or −1 for all.
    qk_matmul_output_mode: 0 for the scaled product, 1 after the cap, 2 after the mask and 3 after the softmax.
    scale: The factor of the scores. By default 1 / √size.
    softcap: If not 0, a score s becomes softcap · tanh(s / softcap) before the mask.
    softmax_precision: ONNX's number for a float type. The softmax is computed in at least that, Q's and float32.
    """
    queries = Heads.of(q, q_num_heads)
    keys, values = Heads.of(k, kv_num_heads).after(past_key), Heads.of(v, kv_num_heads).after(past_value)
    length, total = queries.length, keys.length
    ends = None if lengths is None else reshaped(lengths, (*lengths.shape, 1, 1, 1))
    offset: Expression = ends - length if ends is not None else 0 if past_key is None else past_key.shape[2]
    whole = None if mask is None else _whole_mask(mask, total, q)
    chosen, added = (whole, None) if mask is not None and mask.dtype == BOOL else (None, whole)
    window = within_window(length, total, offset, left_window_size, 0 if is_causal else right_window_size)
    bias = bias_of(all_of([chosen, window, None if ends is None else positions(total) < ends]), added, q.dtype)

    raw = scores_of(queries, keys, scale)
    limited = capped(raw, softcap)
    scores = biased = limited if bias is None else limited + bias
    blind = None
    if bias is not None and (mask is not None or lengths is not None or left_window_size >= 0):
        # The mask alone shows which rows see nothing. They go unmasked through the softmax, so that no NaN arises.
        blind = Node("Equal", Node("ReduceMax", bias, [-1]), -math.inf)
        scores = limited + Node("Where", blind, 0, bias)
    wide = FLOAT64 if FLOAT64 in (q.dtype, v.dtype, BY_ONNX_NUMBER.get(softmax_precision or 1)) else q.dtype
    weights = Node("Softmax", scores if wide == q.dtype else Node("Cast", scores, to=wide))
    y = weighted(
        weights, queries, values if wide == v.dtype else values._replace(term=Node("Cast", values.term, to=wide))
    )
    if blind is not None:
        y, weights = y._replace(term=Node("Where", blind, 0, y.term)), Node("Where", blind, 0, weights)
    stages = (raw, limited, biased, weights)
    return [y.term if q.ndim == 4 else y.joined(), keys.term, values.term, stages[qk_matmul_output_mode]]


def _flex_shape(q: Spec, k: Spec, v: Spec) -> Shape:
    for name, x in zip("QKV", (q, k, v), strict=True):
        require(x.ndim == 4, name, f"needs {name} to have 4 axes, but it has the shape {list(x.shape)}.")
    check_heads(q.shape, k.shape, v.shape)
    return (*q.shape[:3], v.shape[3])


@composite(
    "FlexAttention(Q, K, V) -> Y",
    onnx="ai.onnx.preview.FlexAttention",
    shape=_flex_shape,
    example=_EXAMPLE,
    samples=lambda draw: Sample(
        *[draw.floats(shape) for shape in ((1, 2, draw.size(), 2), (1, 1, 3, 2), (1, 1, 3, 1))]
    ),
    large=_large,
)
def flex_attention(
    q: Symbol, k: Symbol, v: Symbol, *, scale: float | None = None, softmax_precision: int | None = None
) -> Expression:
    """Attention with no mask. In a model, the graphs score_mod and prob_mod may change the scores and the weights.

    Q: The queries, as (batch, heads, length, size).
    K: The keys. With fewer heads than Q, each serves several neighbours.
    V: The values, with the heads and length of K.
    scale: The factor of the scores. By default 1 / √size.
    softmax_precision: ONNX's number for a float type. The softmax is computed in at least that, Q's and float32.
    """
    return Node("Attention", q, k, v, scale=scale, softmax_precision=softmax_precision)
