"""Health, metadata, configuration and the repository index, as Triton's clients ask for them."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel

import opserve
from app.envelope import SUFFIXES
from app.routes.health import readiness
from app.routes.inference_protocol.served import Served, all_served, find_served
from ops.core.schema import Port
from ops.graph.model import Model
from opserve.dtypes import FLOAT32, FLOATS, PROTOCOL_NAMES

router = APIRouter(prefix="/v2", tags=["inference protocol"])


class ServerMetadata(BaseModel):
    name: str = "opserve"
    version: str = opserve.__version__
    extensions: list[str] = ["binary_tensor_data", "model_configuration", "parameters"]


class TensorMetadata(BaseModel):
    """An op takes many dtypes and any rank, which the protocol cannot say. It shows one dtype and the shape [-1]."""

    name: str
    datatype: str
    shape: list[int]
    optional: bool = False


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class IndexEntry(BaseModel):
    name: str
    version: str
    state: str = "READY"
    reason: str = ""


@router.get("")
async def server_metadata() -> ServerMetadata:
    return ServerMetadata()


@router.get("/health/live")
async def server_live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
async def server_ready(request: Request) -> dict[str, bool]:
    await readiness(request)
    return {"ready": True}


@router.post("/repository/index")
async def repository_index(request: Request) -> list[IndexEntry]:
    return [IndexEntry(name=served.name, version=served.version) for served in all_served(request.app.catalogue)]


def _of_port(port: Port) -> TensorMetadata:
    dtype = FLOAT32 if FLOAT32 in port.dtypes else port.default_dtype(False)
    name = port.name + "_0" * port.variadic
    return TensorMetadata(name=name, datatype=PROTOCOL_NAMES[dtype], shape=[-1], optional=port.optional)


def _of_value(model: Model, name: str) -> TensorMetadata:
    dtype, shape = model.graph.declared.get(name, (FLOAT32, None))
    sizes = [-1] if shape is None else [size if isinstance(size, int) else -1 for size in shape]
    return TensorMetadata(name=name, datatype=PROTOCOL_NAMES[dtype], shape=sizes)


def _gradients(tensors: list[TensorMetadata], optional: bool) -> list[TensorMetadata]:
    floats = {PROTOCOL_NAMES[dtype] for dtype in FLOATS}
    return [
        tensor.model_copy(update={"name": tensor.name + SUFFIXES["gradients"], "optional": optional or tensor.optional})
        for tensor in tensors
        if tensor.datatype in floats
    ]


def model_metadata(served: Served) -> ModelMetadata:
    target = served.target
    if isinstance(target, Model):
        graph, platform = target.graph, "onnx_onnxv1"
        inputs, outputs = ([_of_value(target, name) for name in names] for names in (graph.inputs, graph.outputs))
        differentiable = [tensor for tensor in inputs if tensor.name not in graph.without_gradient]
    else:
        platform = "opserve_op"
        inputs, outputs = ([*map(_of_port, ports)] for ports in (target.inputs, target.outputs))
        differentiable = [_of_port(port) for port in target.inputs if target.differentiable(port)]
    if served.gradient:
        inputs, outputs = inputs + _gradients(outputs, True), outputs + _gradients(differentiable, False)
    return ModelMetadata(
        name=served.name, versions=[*served.versions], platform=platform, inputs=inputs, outputs=outputs
    )


def model_ready(served: Served) -> dict[str, Any]:
    return {"name": served.name, "ready": True}


def model_config(served: Served) -> dict[str, Any]:
    metadata = model_metadata(served)
    config: dict[str, Any] = {
        "name": served.name,
        "platform": metadata.platform,
        "backend": "opserve",
        "max_batch_size": 0,
    }
    for side, tensors in (("input", metadata.inputs), ("output", metadata.outputs)):
        config[side] = [
            {"name": tensor.name, "data_type": f"TYPE_{tensor.datatype}", "dims": tensor.shape}
            | ({"optional": tensor.optional} if side == "input" else {})
            for tensor in tensors
        ]
    return config


def _add_model_routes(suffix: str, answer: Callable[[Served], Any]) -> None:
    async def latest(request: Request, name: str) -> Any:
        return answer(find_served(request.app.catalogue, name))

    async def versioned(request: Request, name: str, version: str) -> Any:
        return answer(find_served(request.app.catalogue, name, version))

    reply = answer.__annotations__["return"]
    router.get(f"/models/{{name}}{suffix}", name=answer.__name__, response_model=reply)(latest)
    router.get(
        f"/models/{{name}}/versions/{{version}}{suffix}", name=f"versioned_{answer.__name__}", response_model=reply
    )(versioned)


_add_model_routes("", model_metadata)
_add_model_routes("/ready", model_ready)
_add_model_routes("/config", model_config)
