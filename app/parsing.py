"""Bodies to Python objects, with large tensor data left where it lies and lists counted before they are built."""

import codecs
import gc
import io
import os
import re
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from app.errors import HttpError
from ops.core.errors import LimitError
from opserve.wire import Base64

Body = bytes | memoryview
Claim = Callable[[int], None]
"""Told the bytes that the parsed objects may take, before they are built."""

LIFTED_BYTES = 16_384
BYTES_PER_ITEM = 128
# Smaller bodies are parsed without a count or a claim. Their objects stay within some tens of megabytes.
UNCOUNTED_BYTES = 1 << 20


def _account(items: int, other_bytes: int, max_items: int, claim: Claim) -> None:
    if items > max_items:
        raise LimitError(
            "item_limit",
            f"The body's lists hold more than the limit of {max_items:,} items (OPSERVE_MAX_ITEMS). "
            "Send large tensors as base64 or msgpack bytes.",
        )
    claim(items * BYTES_PER_ITEM + other_bytes)


def _decode(decode: Callable[[Body], Any], body: Body, name: str) -> Any:
    # What is parsed has no cycles. Looking for them as it grows would take most of the time of nested lists.
    if pause := len(body) > LIFTED_BYTES and gc.isenabled():
        gc.disable()
    try:
        return decode(body)
    except RecursionError:
        raise HttpError(400, "nested_too_deep", "The body is nested too deeply: no request needs 40 levels.") from None
    except UnicodeDecodeError:
        raise HttpError(400, "malformed_body", "The body holds text that is not UTF-8.") from None
    except (msgspec.DecodeError, ValueError, OverflowError, TypeError) as error:
        if str(error).startswith("Number out of range"):
            raise HttpError(422, "invalid_value", "A number in the body is too large for float64.") from None
        cause = str(error).removeprefix("JSON is malformed: ") if body else "it is empty"
        raise HttpError(400, "malformed_body", f"The body is not valid {name}: {cause}.") from None
    finally:
        if pause:
            gc.enable()


# JSON

_decode_json = msgspec.json.Decoder().decode
_DATA_TEXT = re.compile(rb'"data"\s{0,8}:\s{0,8}"')
_MARK = os.urandom(16).hex()
_MINUS_ZERO = re.compile(rb"-0[,\]}\s]")
_ENDS_A_NUMBER = np.array([_MINUS_ZERO.match(b"-0%c" % byte) is not None for byte in range(256)])
_WINDOW = 1 << 18
_TEXT = rb'"(?:[^"\\]++|\\.)*+"?'
_TEXT_OR_ODD_NUMBER = re.compile(rb"(%b)|(NaN|-?Infinity)|(?<![eE])-0(?![.0-9eE])" % _TEXT, re.DOTALL)
_PARTS_PER_STRETCH = 4096
# A stretch ends after a comma or a string, and so never within a token.
_STRETCH = re.compile(rb'(?:[^",]*+(?:,|%b|\Z)){1,%d}+' % (_TEXT, _PARTS_PER_STRETCH), re.DOTALL)


def parse_json(body: Body, max_items: int, claim: Claim) -> Any:
    if body[:3] == codecs.BOM_UTF8:
        body = memoryview(body)[3:]
    pieces, lifted = _lift_base64(body) if len(body) > LIFTED_BYTES else ([body], {})
    if len(body) > min(UNCOUNTED_BYTES, max_items):
        items, is_plain = _survey_json(pieces, max_items)
        # The text is copied, and made into strings, which one wide character makes 4 times as long.
        _account(items, len(body) + (1 if is_plain else 5) * sum(map(len, pieces)), max_items, claim)
    text = b"".join(pieces)
    if _may_have_odd_numbers(text):
        claim(len(text) * 9 // 8)
        text = _with_odd_numbers_rewritten(text)
    try:
        message = _decode(_decode_json, text, "JSON")
    except HttpError as error:
        if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            error.detail = "The body is UTF-16. JSON must be UTF-8."
        elif text[:1] >= b"\x80":
            error.detail = "The body is not UTF-8 JSON. If it is msgpack, send Content-Type: application/msgpack."
        elif found := re.search(r" \(byte (\d+)\)", error.detail):
            error.detail = error.detail.replace(found[0], _place(text, int(found[1]), len(text) == len(body)))
        raise
    if lifted:
        _restore(message, lifted)
    return message


def _place(text: bytes, offset: int, as_sent: bool) -> str:
    """Where a fault lies. Rewriting the text moves its bytes, but not its lines."""
    line = 1 + text.count(b"\n", 0, offset)
    return f" (line {line}, byte {offset})" if as_sent else f" (line {line})"


def _may_have_odd_numbers(text: bytes) -> bool:
    """Python writes NaN bare, which JSON forbids, and Go writes -0.0 as -0, which would be read as the integer 0."""
    if _has_token(text, b"NaN") or _has_token(text, b"Infinity"):
        return True
    if len(text) <= LIFTED_BYTES:
        return _MINUS_ZERO.search(text) is not None
    # Every other number may begin with "-0.", and the regular expression would stop at each.
    for start in range(0, len(text), _WINDOW):
        part = np.frombuffer(text, np.uint8)[start : start + _WINDOW + 2]
        doubts = (part[:-2] == ord("-")) & (part[1:-1] == ord("0")) & (part[2:] != ord("."))
        if doubts.any() and _ENDS_A_NUMBER[part[2:][doubts]].any():
            return True
    return False


def _with_odd_numbers_rewritten(text: bytes) -> bytes:
    """A stretch at a time, since other threads wait for as long as a regular expression runs."""
    rewritten = io.BytesIO()
    for match in _STRETCH.finditer(text):
        if _may_have_odd_numbers(stretch := match[0]):
            # Valid JSON has at most one match in each part. Any further ones would only take memory.
            stretch = _TEXT_OR_ODD_NUMBER.sub(_as_json, stretch, _PARTS_PER_STRETCH)
        rewritten.write(stretch)
    return rewritten.getvalue()


def _as_json(match: re.Match[bytes]) -> bytes:
    return match[1] or (b'"%b"' % match[2] if match[2] else b"-0.0")


def _has_token(text: bytes, token: bytes) -> bool:
    # Looking for one byte is many times faster, and number lists have no capitals.
    return token[0] in text and token in text


def _next_quote_or_escape(view: memoryview, position: int) -> int:
    """Or the length, if there is none. A memoryview cannot search, so this copies windows that stay in cache."""
    size = 64
    while window := bytes(view[position : position + size]):
        if found := [offset for offset in (window.find(b'"'), window.find(b"\\")) if offset >= 0]:
            return position + min(found)
        position, size = position + len(window), min(32 * size, 1 << 16)
    return len(view)


def _lift_base64(body: Body) -> tuple[list[Body], dict[str, Base64]]:
    """The body in pieces, with each long `data` string swapped for a mark, and what the marks stand for."""
    view = memoryview(body)
    pieces: list[Body] = []
    lifted: dict[str, Base64] = {}
    copied = position = 0
    # Past this many quotes the body is a graph, whose text is better left to the parser.
    for _ in range(2000):
        if (position := _next_quote_or_escape(view, position)) == len(view):
            break
        if (match := _DATA_TEXT.match(view, position)) is None:
            position += 1
            continue
        start = match.end()
        position = _next_quote_or_escape(view, start)
        if position - start > LIFTED_BYTES and bytes(view[position : position + 1]) == b'"':
            mark = f"{_MARK}{len(lifted)}"
            lifted[mark] = Base64(view[start:position])
            pieces += (view[copied:start], mark.encode())
            copied = position
    return [*pieces, view[copied:]] if lifted else [body], lifted


def _restore(message: Any, lifted: dict[str, Base64]) -> None:
    pending = [(message, False)]
    while pending:
        item, in_attrs = pending.pop()
        if type(item) is dict:
            if type(data := item.get("data")) is str and data in lifted:
                # Attributes become part of a cache's key, so they get text of their own.
                item["data"] = str(lifted[data].text, "latin-1") if in_attrs else lifted[data]
            pending += [(value, in_attrs or key == "attrs") for key, value in item.items()]
        elif type(item) is list and dict in map(type, item):
            pending += [(value, in_attrs) for value in item]


def _survey_json(pieces: list[Body], max_items: int) -> tuple[int, bool]:
    """The number of items, and whether the text is ASCII without escapes."""
    items, is_plain = 0, True
    arrays = (np.frombuffer(piece, np.uint8) for piece in pieces)
    for part in (array[start : start + _WINDOW] for array in arrays for start in range(0, len(array), _WINDOW)):
        items += int(np.count_nonzero(part == ord(",")) + np.count_nonzero(part == ord("[")))
        # An object with one member holds no comma, and takes as much memory as two items.
        items += 2 * int(np.count_nonzero(part == ord("{")))
        is_plain = is_plain and bool(part.max() < 128) and ord("\\") not in part
        if items > max_items:
            break
    return items, is_plain


# msgpack

_decode_msgpack = msgspec.msgpack.Decoder().decode
# One value, or the header of a list or map, of a length that its first byte tells.
_TOKEN = (
    rb"[\x00-\x9f\xc0\xc2\xc3\xe0-\xff]|[\xcb\xcf\xd3].{8}|[\xca\xce\xd2\xdd\xdf].{4}|[\xcd\xd1\xdc\xde].{2}|[\xcc\xd0].|"
    + b"|".join(rb"\x%x.{%d}" % (0xA0 + length, length) for length in range(32))
)
_RUN = 1024
_ONE_TOKEN = re.compile(_TOKEN, re.DOTALL)
_RUN_OF_TOKENS = re.compile(rb"(?:%b){0,%d}" % (_TOKEN, _RUN), re.DOTALL)
_LENGTH_WIDTHS = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
_BYTES_TAGS = (0xC4, 0xC5, 0xC6)
# A long string or bytes costs a round of the Python loop below, so it counts as this many items.
_ITEMS_PER_ROUND = 16


def parse_msgpack(body: Body, max_items: int, claim: Claim) -> Any:
    if len(body) <= min(UNCOUNTED_BYTES, max_items):
        return _decode(_decode_msgpack, body, "msgpack")
    view = memoryview(body)
    pieces: list[Body] = []
    lifted: list[memoryview] = []
    items = copied = position = 0
    while position < len(view) and items <= max_items:
        run = _RUN_OF_TOKENS.match(view, position)
        assert run is not None
        start, position = run.span()
        if _ONE_TOKEN.match(view, position):
            items += _RUN
            continue
        items += len(_ONE_TOKEN.findall(view, start, position))
        if position == len(view):
            break
        if (tag := view[position]) not in _LENGTH_WIDTHS:
            cause = f"it is cut off, or has an extension type, at byte {position}"
            raise HttpError(400, "malformed_body", f"The body is not valid msgpack: {cause}.")
        items += _ITEMS_PER_ROUND
        start = position + 1 + _LENGTH_WIDTHS[tag]
        end = start + int.from_bytes(view[position + 1 : start])
        if tag in _BYTES_TAGS and end - start > LIFTED_BYTES and end <= len(view):
            # An extension value takes the place of the bytes, and the decoder's hook hands back a view of them.
            pieces += (view[copied:position], b"\xd6\x00" + len(lifted).to_bytes(4))
            lifted.append(view[start:end])
            copied = end
        position = end
    pieces.append(view[copied:])
    _account(items, 5 * sum(map(len, pieces)), max_items, claim)
    decoder = msgspec.msgpack.Decoder(ext_hook=lambda _, index: lifted[int.from_bytes(index)])
    return _decode(decoder.decode, b"".join(pieces), "msgpack")
