"""What a Triton `config.pbtxt` says about which files to serve."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from google.protobuf import descriptor_pb2, message_factory, text_format

from ops.graph.model import ModelError

MODEL_FILE = "model.onnx"

# The part of Triton's ModelConfig that we read. The text format goes by names, so the numbers are our own.
_SCHEMA = """
name: "triton.proto"
syntax: "proto3"
message_type {
  name: "Config"
  field { number: 1 name: "platform" type: TYPE_STRING }
  field { number: 2 name: "backend" type: TYPE_STRING }
  field { number: 3 name: "default_model_filename" type: TYPE_STRING }
  field { number: 4 name: "version_policy" type_name: "Policy" }
}
message_type {
  name: "Policy"
  oneof_decl { name: "choice" }
  field { number: 1 name: "latest" type_name: "Latest" oneof_index: 0 }
  field { number: 2 name: "all" type_name: "All" oneof_index: 0 }
  field { number: 3 name: "specific" type_name: "Specific" oneof_index: 0 }
}
message_type { name: "Latest" field { number: 1 name: "num_versions" type: TYPE_UINT32 } }
message_type { name: "All" }
message_type { name: "Specific" field { number: 1 name: "versions" type: TYPE_INT64 label: LABEL_REPEATED } }
"""
_Message = message_factory.GetMessages([text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())])["Config"]


class Config(NamedTuple):
    filename: str = MODEL_FILE
    other_backend: str = ""
    """The backend that the model is written for, if what it runs is not an ONNX file."""
    latest: int | None = 1
    """How many of the highest versions are served, or None for all."""
    specific: frozenset[int] = frozenset()

    def served(self, versions: Collection[int]) -> list[int]:
        """The versions that the policy asks for, highest first. A specific one need not be among `versions`."""
        return sorted(self.specific or versions, reverse=True)[: self.latest]


def _with_colons(text: str) -> Iterator[str]:
    """The lines, with `input [` as `input : [`. Only then can protobuf skip a list that it does not know."""
    previous = ""
    for line in text.split("\n"):
        tokenizer, tokens = text_format.Tokenizer([line]), []
        while not tokenizer.AtEnd():
            tokens.append(": [" if tokenizer.token == "[" and previous != ":" else tokenizer.token)
            previous = tokenizer.token
            tokenizer.NextToken()
        yield " ".join(tokens)


def read_config(path: Path) -> Config:
    try:
        message = text_format.ParseLines(_with_colons(path.read_text("utf-8")), _Message(), allow_unknown_field=True)
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from None
    filename, backend = message.default_model_filename, message.backend or message.platform
    is_onnx = backend.startswith("onnxruntime") or filename.endswith(".onnx")
    config = Config(filename or MODEL_FILE, "" if is_onnx else backend)
    policy = message.version_policy
    if policy.latest.num_versions:
        return config._replace(latest=policy.latest.num_versions)
    if policy.HasField("all") or policy.specific.versions:
        return config._replace(latest=None, specific=frozenset(policy.specific.versions))
    if message.HasField("version_policy"):
        raise ModelError(f"The version_policy in {path} chooses no version.")
    return config
