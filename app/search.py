"""Finding ops by the words that a newcomer would try."""

import difflib
import re
from collections.abc import Sequence

from ops.core.schema import Op

_NAME_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SHORTEST_ABBREVIATION = 3


def search(ops: Sequence[Op], query: str) -> list[Op]:
    """The ops that match every word, best first. If none does, those whose names come near."""
    words = re.findall(r"[^\s_-]+", query.lower())
    if not words:
        return list(ops)
    found = [op for op in ops if _mentions(_text(op), words) or _share_spelt_out(op, words) == 1]
    if found:
        return sorted(found, key=lambda op: _distance(op, query.strip(), words))
    nearest = difflib.get_close_matches("".join(words), {name for op in ops for name in _names(op)}, 8, 0.75)
    misspelt = list(dict.fromkeys(op for name in nearest for op in ops if name in _names(op)))
    partly_spelt = [op for op in ops if _share_spelt_out(op, words)]
    return misspelt or sorted(partly_spelt, key=lambda op: _distance(op, query.strip(), words))


def _names(op: Op) -> list[str]:
    return [name.lower().replace("_", "") for name in (op.name, *op.aliases)]


def _text(op: Op) -> str:
    return " ".join((*_names(op), op.family, op.doc))


def _mentions(text: str, words: list[str]) -> bool:
    return all(word in text.lower() for word in words)


def _share_spelt_out(op: Op, words: list[str]) -> float:
    """How much of the name the words write in full, as "matrix multiply" does all of MatMul. 0 if a word is foreign."""
    parts = [part.lower() for part in _NAME_PART.findall(op.name)]
    stems = tuple(part for part in parts if len(part) >= _SHORTEST_ABBREVIATION)
    if not all(word.startswith(stems) for word in words):
        return 0
    return sum(any(stem in word for word in words) for stem in stems) / len(parts)


def _distance(op: Op, query: str, words: list[str]) -> tuple[float, ...]:
    names, sought = _names(op), "".join(words)
    return (
        query != op.name,
        sought not in names,
        not any(sought in name for name in names),
        op.is_gradient,
        not any(name.startswith(sought) for name in names),
        not _mentions(_text(op), words),
        -_share_spelt_out(op, words),
        -max(len(name) * sought.startswith(name) for name in names),
        not _mentions(op.summary, words),
    )
