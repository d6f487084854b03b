"""onnxruntime's attention ops, which only models can name."""

from typing import Any, Literal

import numpy as np

from ops import Array, DType, Expression, Ints, Lazy, Node, Shape, Spec, Symbol, require
from ops.core.declare import unlisted_composite
from ops.core.gradient import reshaped
from ops.core.spec import require_shape
from ops.library.attention.heads import (
    Heads,
    bias_of,
    capped,
    check_heads,
    heads_shape,
    part,
    positions,
    require_broadcast,
    scores_of,
    total_length,
    weighted,
    within_window,
)
from opserve.dtypes import INT64

_HIDDEN = -10_000.0
"""What onnxruntime adds to the score of a key that is padding."""


def _check_masks(mask: Spec | None, added: Spec | None, scores: Shape) -> None:
    batch, _, length, total = scores
    forms = [(batch,), (2 * batch,), (3 * batch + 2,), (batch, total), (batch, length, total), (batch, 1), (1, 1)]
    if mask is not None:
        message = f"needs a mask of the shape {list(forms[0])}, {list(forms[3])} or {list(forms[4])}."
        require(mask.shape in forms, "mask", f"{message} It has {list(mask.shape)}.")
    if added is not None:
        require_broadcast(added.shape, scores, "attention_bias")


def _unpadded(mask: Symbol, batch: int, total: int) -> Lazy:
    """A vector holds each sample's end, and then perhaps its start."""
    if mask.ndim > 1:
        return reshaped(mask, (mask.shape[0], *[1] * (4 - mask.ndim), *mask.shape[1:])) > 0
    end, start = (reshaped(Node("Cast", part(mask, at, at + batch), to=INT64), (batch, 1, 1, 1)) for at in (0, batch))
    return (positions(total) < end) & (positions(total) >= start) if mask.size == 2 * batch else positions(total) < end


def _attended(
    q: Heads, k: Heads, v: Heads, masks: tuple[Symbol | None, Symbol | None], dtype: DType, attrs: dict[str, Any]
) -> Lazy:
    mask, added = masks
    bias = None if mask is None else bias_of(_unpadded(mask, q.shape[0], k.length), None, dtype, attrs["hidden"])
    bias = added if bias is None else bias if added is None else bias + added
    if attrs["unidirectional"]:
        bias = bias_of(within_window(q.length, k.length, attrs["past"], -1, 0), bias, dtype)
    scores = scores_of(q, k, attrs["scale"] or None)
    return weighted(Node("Softmax", scores if bias is None else scores + bias), q, v).joined()


def _sliced_shapes(rows: Spec | Symbol, counts: Ints, widths: Ints | None, name: str) -> list[Shape]:
    """By heads, the shapes of the queries, keys and values that lie side by side."""
    require(rows.ndim == 3, name, f"needs {name} to have 3 axes, but it has the shape {list(rows.shape)}.")
    require(min(counts) > 0, "num_heads", "needs a positive number of heads.")
    batch, length, width = rows.shape
    widths = widths or tuple(width // sum(counts) * count for count in counts)
    fits = len(widths) == 3 and sum(widths) == width and min(widths) >= 0
    require(fits, name, f"cannot split the last axis of {name}, {width}, into queries, keys and values.")
    parts = [Spec(rows.dtype, (batch, length, own)) for own in widths]
    return [heads_shape(x, count, name, "num_heads") for x, count in zip(parts, counts, strict=True)]


def _sliced(rows: Lazy, shapes: list[Shape]) -> list[Heads]:
    split = Node("Split", rows, [shape[1] * shape[3] for shape in shapes], axis=-1, num_outputs=3)
    return [Heads.split(split.output(k), shape) for k, shape in enumerate(shapes)]


def _projected_shapes(
    rows: Spec, mask: Spec | None, past: Spec | None, added: Spec | None, **attrs: Any
) -> list[Shape]:
    q, k, v = _sliced_shapes(rows, (attrs["num_heads"],) * 3, attrs["qkv_hidden_sizes"], "input")
    check_heads(q, k, v, ("input", "input"))
    require(past is None or past.shape[:1] == (2,), "past", "needs past to hold keys and values along its first axis.")
    total = total_length(k, past and Spec(past.dtype, past.shape[1:]), "past")
    _check_masks(mask, added, (*q[:3], total))
    return [(q[0], q[2], v[1] * v[3]), (2, *k[:2], total, k[3])]


def _projected_attention(
    rows: Symbol,
    mask: Symbol | None,
    past: Symbol | None,
    added: Symbol | None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = _HIDDEN,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> list[Expression]:
    q, k, v = _sliced(rows, _sliced_shapes(rows, (num_heads,) * 3, qkv_hidden_sizes, "input"))
    if past is not None:
        k, v = (new.after(Heads(Node("Gather", past, at), past.shape[1:])) for at, new in enumerate((k, v)))
    attrs = {"hidden": mask_filter_value, "unidirectional": unidirectional, "past": k.length - q.length, "scale": scale}
    present = Node("Concat", *[Node("Unsqueeze", x.term, [0]) for x in (k, v)], axis=0)
    return [_attended(q, k, v, (mask, added), rows.dtype, attrs), present]


PROJECTED_ATTENTION = unlisted_composite(
    "Attention(input, mask?: int32, past?, attention_bias?) -> output, present?",
    _projected_attention,
    shape=_projected_shapes,
)
"""onnxruntime's Attention, after the product with its weights."""


def _multi_head_forms(query: Spec | Symbol, key: Any, value: Any, count: int) -> list[Shape]:
    """By heads, the shapes of the three. A tensor of 5 axes holds several, along its axis 3."""
    if query.ndim == 5 and key is None and query.shape[2:4] == (count, 3):
        return [(query.shape[0], count, query.shape[1], query.shape[4])] * 3
    require(
        query.ndim == 3 and key is not None, "query", "needs a query of 3 axes with a key, or all packed in 5 axes."
    )
    q = heads_shape(query, count, "query", "num_heads")
    if key.ndim == 5 and value is None and key.shape[2:4] == (count, 2):
        return [q, *[(key.shape[0], count, key.shape[1], key.shape[4])] * 2]
    require(value is not None, "value", "needs a value, or one packed with the key in 5 axes.")
    return [q, heads_shape(key, count, "key", "num_heads"), heads_shape(value, count, "value", "num_heads")]


def _multi_head_shapes(*inputs: Any, num_heads: int) -> list[Shape]:
    query, key, value, bias, mask, added, past_key, past_value = inputs
    q, k, v = _multi_head_forms(query, key, value, num_heads)
    check_heads(q, k, v, ("key", "value"))
    if bias is not None:
        require_shape(bias, (num_heads * (q[3] + k[3] + v[3]),), "bias")
    total = total_length(k, past_key, "past_key")
    require(
        total_length(v, past_value, "past_value") == total, "past_value", "needs past keys and values of one length."
    )
    _check_masks(mask, added, (*q[:3], total))
    return [(q[0], q[2], num_heads * v[3]), (*k[:2], total, k[3]), (*k[:2], total, v[3])]


def _multi_head_attention(
    *inputs: Any, num_heads: int, mask_filter_value: float = _HIDDEN, scale: float = 0.0, unidirectional: bool = False
) -> list[Expression]:
    query, key, value, bias, mask, added, past_key, past_value = inputs
    sources = [(x, at) for x in (query, key, value) if x is not None for at in range(x.shape[3] if x.ndim == 5 else 1)]
    heads, start = [], 0
    for (x, at), shape in zip(sources, _multi_head_forms(query, key, value, num_heads), strict=True):
        own = Heads.split(Node("Gather", x, at, axis=3), shape) if x.ndim == 5 else Heads.of(x, num_heads)
        # Keys and values that come split into heads are a cache, and have had their bias.
        if bias is not None and x.ndim != 4:
            own_bias = reshaped(part(bias, start, start + num_heads * shape[3]), (num_heads, 1, shape[3]))
            own = own._replace(term=own.term + own_bias)
        heads.append(own)
        start += num_heads * shape[3]
    q, k, v = heads[0], heads[1].after(past_key), heads[2].after(past_value)
    past = k.length - heads[1].length
    attrs = {
        "hidden": mask_filter_value,
        "unidirectional": unidirectional and q.length > 1,
        "past": past,
        "scale": scale,
    }
    return [_attended(q, k, v, (mask, added), query.dtype, attrs), k.term, v.term]


MULTI_HEAD_ATTENTION = unlisted_composite(
    "MultiHeadAttention(query, key?, value?, bias?, mask?: int32, attention_bias?, past_key?, past_value?)"
    " -> output, present_key?, present_value?",
    _multi_head_attention,
    shape=_multi_head_shapes,
)


def _grouped_forms(query: Spec | Symbol, key: Any, value: Any, count: int, shared: int) -> list[Shape]:
    if key is None and value is None:
        return _sliced_shapes(query, (count, shared, shared), None, "query")
    named = {"query": (query, count), "key": (key, shared), "value": (value, shared)}
    require(
        all(x is not None and x.ndim == 3 for x, _ in named.values()), "key", "needs query, key and value of 3 axes."
    )
    return [heads_shape(x, own, name, "num_heads") for name, (x, own) in named.items()]


def _cache_length(total: Array, past: Spec | Symbol | None) -> int:
    return max(int(total.flat[0]), 0 if past is None else past.shape[2])


def _grouped_shapes(*inputs: Any, num_heads: int, kv_num_heads: int, do_rotary: bool) -> list[Shape]:
    query, key, value, past_key, past_value, lasts, total, cos, sin, _, added, sinks = inputs
    q, k, v = _grouped_forms(query, key, value, num_heads, kv_num_heads)
    check_heads(q, k, v, ("key", "value"))
    require(k[2] == q[2], "key", "needs as many new keys as queries.")
    paired = total_length(k, past_key, "past_key") == total_length(v, past_value, "past_value")
    require(
        paired and (past_key is None) == (past_value is None), "past_value", "needs past keys and values of one length."
    )
    require(lasts.size == q[0], "seqlens_k", f"needs seqlens_k to have one number for each of the {q[0]} samples.")
    message = f"needs total_sequence_length to be one number, at least the {q[2]} queries."
    require(total.size == 1 and total.flat[0] >= q[2], "total_sequence_length", message)
    has_angles = cos is not None and sin is not None and cos.ndim == 2
    require(has_angles or not do_rotary, "cos_cache", "needs cos_cache and sin_cache of 2 axes for do_rotary.")
    if added is not None:
        require_broadcast(added.shape, (*q[:3], int(total.flat[0])), "attention_bias")
    if sinks is not None:
        require_shape(sinks, (num_heads,), "head_sink")
    length = _cache_length(total, past_key)
    return [(q[0], q[2], num_heads * v[3]), (*k[:2], length, k[3]), (*k[:2], length, v[3])]


def _cached(new: Heads, past: Symbol | None, starts: Lazy, length: int) -> Heads:
    """Each sample's first `starts` rows of the past, then its new rows, then zeros."""
    whole, at = new.after(past), positions(length)
    rows = Node("Where", at < starts, at, Node("Min", at - starts, new.length) + (whole.length - new.length))
    source = Node("Pad", Node("Transpose", whole.term, perm=[0, 2, 1, 3]), [0, 1], None, [1])
    batch, count, _, size = new.shape
    return Heads.split(
        Node("GatherND", source, Node("Unsqueeze", rows, [2]), batch_dims=1), (batch, count, length, size)
    )


def _group_query_attention(
    *inputs: Any,
    num_heads: int,
    kv_num_heads: int,
    causal: bool = True,
    do_rotary: bool = False,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> list[Expression]:
    query, key, value, past_key, past_value, lasts, total, cos, sin, ids, added, sinks = inputs
    shapes = _grouped_forms(query, key, value, num_heads, kv_num_heads)
    q, k, v = _sliced(query, shapes) if key is None else map(Heads.split, (query, key, value), shapes)
    batch, _, count, _ = q.shape
    length, ends = _cache_length(total, past_key), reshaped(Node("Cast", lasts, to=INT64), (batch, 1)) + 1
    # A first prompt is padded on the right, so its samples all start at 0.
    starts = Node("Max", ends - count, 0) * int(total.flat[0] != count)
    if do_rotary:
        places = starts + positions(count) if ids is None else ids if ids.size > 1 else ids + positions(count)
        turn: dict[str, Any] = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cos.shape[1]}
        q, k = (x._replace(term=Node("RotaryEmbedding", x.term, cos, sin, places, **turn)) for x in (q, k))
    k, v = _cached(k, past_key, starts, length), _cached(v, past_value, starts, length)

    offsets, left = reshaped(starts, (batch, 1, 1, 1)), local_window_size - 1 if local_window_size > 0 else -1
    seen = (
        within_window(count, length, offsets, left, 0)
        if causal
        else positions(length) < reshaped(ends, (batch, 1, 1, 1))
    )
    if added is not None and added.shape[-1:] not in ((), (1,), (length,)):
        added = Node("Pad", added, [0, length - added.shape[-1]], None, [-1])
    scores = capped(scores_of(q, k, scale or None), softcap) + bias_of(seen, added, query.dtype)
    if sinks is None and smooth_softmax != 1:
        weights: Lazy = Node("Softmax", scores)
    else:
        sink = np.zeros((), query.dtype) if sinks is None else reshaped(sinks, (num_heads, 1, 1))
        widened = Node("Concat", scores, Node("Expand", sink, (batch, num_heads, count, 1)), axis=-1)
        weights = part(Node("Softmax", widened), 0, length)
    return [weighted(weights, q, v).joined(), k.term, v.term]


GROUP_QUERY_ATTENTION = unlisted_composite(
    "GroupQueryAttention(query, key?, value?, past_key?, past_value?, seqlens_k: int32, total_sequence_length: int32,"
    " cos_cache?, sin_cache?, position_ids?: int64, attention_bias?, head_sink?)"
    " -> output, present_key?, present_value?",
    _group_query_attention,
    shape=_grouped_shapes,
    decides_shape=["total_sequence_length"],
)


def _rotary_shape(x: Spec, ids: Spec, cos: Spec, sin: Spec) -> Shape:
    require(x.ndim in (3, 4), "input", f"needs input to have 3 or 4 axes, but it has the shape {list(x.shape)}.")
    require(cos.ndim == 2 and cos.shape[1], "cos_cache", "needs cos_cache to have a row of cosines for each position.")
    return x.shape


def _rotary_embedding(
    x: Symbol,
    ids: Symbol,
    cos: Symbol,
    sin: Symbol,
    *,
    interleaved: bool = False,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Expression:
    """A single position is that of the first token. onnxruntime ignores `scale` too."""
    places = reshaped(ids, (1, 1)) + positions(x.shape[-2]) if ids.size == 1 else ids
    turned = rotary_embedding_dim or 2 * cos.shape[1]
    attrs: dict[str, Any] = {"num_heads": num_heads or x.shape[-1] // turned, "rotary_embedding_dim": turned}
    return Node("RotaryEmbedding", x, cos, sin, places, interleaved=interleaved, **attrs)


ROTARY_EMBEDDING = unlisted_composite(
    "RotaryEmbedding(input, position_ids: int64, cos_cache, sin_cache) -> output",
    _rotary_embedding,
    shape=_rotary_shape,
)
