"""Positions encoded as rotations."""

from ops import Draw, Expression, Lazy, Node, Sample, Shape, Spec, Symbol, composite, require
from ops.core.gradient import reshaped
from ops.core.spec import require_shape
from ops.library.attention.heads import heads_shape, part, require_broadcast


def _shape(
    x: Spec, cos: Spec, sin: Spec, ids: Spec | None, *, num_heads: int | None, rotary_embedding_dim: int
) -> Shape:
    batch, _, length, size = heads_shape(x, num_heads if x.ndim == 3 else None, "X", "num_heads")
    turned = rotary_embedding_dim or size
    message = f"rotates pairs, so it needs an even number of each head's {size} elements, not {turned}."
    require(0 <= turned <= size and turned % 2 == 0, "rotary_embedding_dim", message)
    rank = 3 if ids is None else 2
    message = f"needs cos_cache to have {rank} axes, the last of {turned // 2}, but it has {list(cos.shape)}."
    require(cos.ndim == rank and cos.shape[-1] == turned // 2, "cos_cache", message)
    require_shape(sin, cos.shape, "sin_cache")
    if ids is None:
        require_broadcast(cos.shape, (batch, length, turned // 2), "cos_cache")
    else:
        require(ids.ndim == 2, "position_ids", "needs position_ids to have 2 axes.")
        require_broadcast(ids.shape, (batch, length), "position_ids")
    return x.shape


def _samples(draw: Draw) -> Sample:
    batch, count, length, pairs = draw.size(), draw.integer(1, 2), draw.size(), draw.integer(1, 2)
    size, ids = 2 * pairs + draw.integer(0, 2), draw.choice(None, draw.integers((batch, length), 0, 4))
    x = draw.floats(draw.choice((batch, count, length, size), (batch, length, count * size)))
    cos, sin = (draw.floats((batch, length, pairs) if ids is None else (5, pairs)) for _ in range(2))
    return Sample(x, cos, sin, ids, interleaved=draw.flag(), num_heads=count, rotary_embedding_dim=2 * pairs)


@composite(
    "RotaryEmbedding(X, cos_cache, sin_cache, position_ids?: int64) -> Y",
    onnx=True,
    shape=_shape,
    example=Sample([[[[1.0, 0.0], [1.0, 0.0]]]], [[[1.0], [0.6]]], [[[0.0], [0.8]]]),
    samples=_samples,
    large=lambda draw: Sample(draw.floats((4, 16, 256, 64)), draw.floats((4, 256, 32)), draw.floats((4, 256, 32))),
)
def rotary_embedding(
    x: Symbol,
    cos: Symbol,
    sin: Symbol,
    ids: Symbol | None,
    *,
    interleaved: bool = False,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Expression:
    """Turns pairs of elements in each head by angles that depend on the token's position.

    X: The tokens, as (batch, heads, length, size) or (batch, length, heads · size).
    cos_cache: The cosine for each pair: (positions, pairs) with position_ids, and otherwise (batch, length, pairs).
    sin_cache: The sines, likewise.
    position_ids: The row of the caches for each token, as (batch, length).
    interleaved: Whether a pair is two neighbours. Otherwise it has one element in each half.
    num_heads: The number of heads, if X has 3 axes.
    rotary_embedding_dim: How many of a head's elements are turned, or 0 for all.
    """
    *lead, size = x.shape if x.ndim == 4 else (*x.shape[:2], num_heads or 1, x.shape[2] // (num_heads or 1))
    pairs, heads = cos.shape[-1], reshaped(x, (*lead, size))
    batch, length = (cos if ids is None else ids).shape[:2]
    tokens = (batch, 1, length) if x.ndim == 4 else (batch, length, 1)
    side, paired, single = (-1, (pairs, 2), (pairs, 1)) if interleaved else (-2, (2, pairs), (1, pairs))

    def factors(cache: Symbol) -> Lazy:
        return reshaped(cache if ids is None else Node("Gather", cache, ids), (*tokens, *single))

    turning = reshaped(part(heads, 0, 2 * pairs), (*lead, *paired))
    swapped, sines = Node("Slice", turning, [1], [-3], [side], [-1]), factors(sin)
    turned = reshaped(turning * factors(cos) + swapped * Node("Concat", -sines, sines, axis=side), (*lead, 2 * pairs))
    return reshaped(
        turned if 2 * pairs == size else Node("Concat", turned, part(heads, 2 * pairs, size), axis=-1), x.shape
    )
