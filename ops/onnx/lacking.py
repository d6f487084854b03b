"""What to say of a model that needs ops which opserve does not have."""

from collections.abc import Collection

_TEXT = {
    "RegexFullMatch",
    "StringConcat",
    "StringNormalizer",
    "StringSplit",
    "TfIdfVectorizer",
    "com.microsoft.Tokenizer",
}


def _advice(name: str) -> str | None:
    """What to do about an op of a kind that stays out."""
    domain = name.rpartition(".")[0]
    if name in _TEXT:
        return "It has no strings: turn text into numbers in the caller, and export the model from there on."
    if name == "ImageDecoder":
        return "It decodes no images: send the pixels as a tensor, and export the model from there on."
    if domain == "ai.onnx.preview.training":
        return "It runs no training graphs: export the model for inference, and ask /gradient for its derivatives."
    if domain == "com.microsoft.nchwc":
        return (
            "The nchwc ops are onnxruntime's layout for one processor: serve the original file, or save it again "
            "with the graph optimization level ORT_ENABLE_EXTENDED or lower."
        )
    return None


def lacking_message(lacking: Collection[str]) -> str:
    """Each name is an op's, after its domain and a dot unless that is ONNX's own."""
    names = sorted(lacking)
    sentences = [
        f"It needs ops that opserve lacks: {', '.join(names)}.",
        *dict.fromkeys(filter(None, map(_advice, names))),
    ]
    if suppliable := [name for name in names if _advice(name) is None]:
        sentences.append(
            f"A plug-in can supply an op: declare it with onnx={suppliable[0]!r}, and load it with --plugin."
        )
    return " ".join(sentences)
