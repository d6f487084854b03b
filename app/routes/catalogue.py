"""The routes that describe ops and models. They are plain functions, so FastAPI runs them off the event loop."""

from typing import Annotated, Any, Literal, NotRequired

from fastapi import APIRouter, Query, Request
from pydantic import Field
from typing_extensions import TypedDict

from app.describe import describe_model, describe_op, model_summary, op_summaries
from ops.core.registry import find
from ops.graph.model import find_model

router = APIRouter(prefix="/v1")


class OpSummary(TypedDict):
    name: str
    family: str
    summary: str
    aliases: list[str]
    is_gradient: bool


class OpList(TypedDict):
    ops: list[OpSummary]


class OpPort(TypedDict):
    name: str
    doc: str
    type: Annotated[str, Field(description="Ports of the same type have the same dtype in a call.")]
    dtypes: list[str]
    optional: bool
    variadic: bool


class OpInput(OpPort):
    differentiable: bool
    decides_shape: Annotated[bool, Field(description="Whether a plan needs this input's data.")]


class OpAttribute(TypedDict):
    name: str
    type: Literal["float", "int", "bool", "string", "ints", "floats", "strings", "dtype", "tensor"]
    doc: str
    required: bool
    default: Any
    choices: list[Any]


class GradientNode(TypedDict):
    """I(k) and O(k) are the op's inputs and outputs, GO(k) and GI(k) their gradients. Other inputs are constants."""

    op: str
    inputs: list[Any]
    outputs: list[str | None]
    attrs: dict[str, Any]


class OpDescription(OpSummary):
    doc: str
    inputs: list[OpInput]
    outputs: list[OpPort]
    attrs: list[OpAttribute]
    inplace: Annotated[list[list[int]], Field(description="Pairs of an input and the output that may overwrite it.")]
    onnx: Annotated[str | None, Field(description="The op's name in ONNX.")]
    elementwise: bool
    gradient: Annotated[
        list[GradientNode] | None,
        Field(
            description="The backward nodes of the example: none for a step function, and null if the op declares "
            "none. Each input's `differentiable` says whether it has a gradient."
        ),
    ]
    example: Annotated[dict[str, Any], Field(description="A request that runs as it stands.")]
    gradient_example: Annotated[dict[str, Any] | None, Field(description="The same for `/gradient`, if it has one.")]


class ModelTensor(TypedDict):
    name: str
    dtype: str
    shape: Annotated[list[int | str | None] | None, Field(description="A name or null stands for any size.")]


class ModelInput(ModelTensor):
    differentiable: bool
    decides_shape: bool


class ModelValue(TypedDict):
    name: str
    dtype: Annotated[str | None, Field(description="Null if it is unknown, or the value is no tensor.")]
    shape: list[int | str | None] | None
    op: str


class ModelSummary(TypedDict):
    name: str
    version: str
    revision: Annotated[str, Field(description="A digest of the model's files.")]
    opset: int
    doc: str
    inputs: list[ModelInput]
    outputs: list[ModelTensor]
    labels: NotRequired[Annotated[list[str], Field(description="Text labels, which outputs give as their indices.")]]


class ModelList(TypedDict):
    models: list[ModelSummary]


class ModelDescription(ModelSummary):
    """`weights` and `values` are listed only by a service started with --expose-internals."""

    example: Annotated[dict[str, Any] | None, Field(description="A request that runs, if the inputs are small.")]
    gradient_example: Annotated[dict[str, Any] | None, Field(description="The same for `/gradient`, if it has one.")]
    plan_example: Annotated[
        dict[str, Any] | None,
        Field(description="The same for `/plan`, with no data for large inputs. Null if no sizes were found that fit."),
    ]
    weights: NotRequired[list[ModelTensor]]
    values: NotRequired[list[ModelValue]]


@router.get("/ops", response_model=OpList, tags=["ops"])
def list_ops(
    q: Annotated[str, Query(max_length=200, description="Words to find in the names, aliases and docs.")] = "",
    family: Annotated[str, Query(max_length=200, description="Only the ops of this family.")] = "",
) -> Any:
    """The ops in alphabetical order, or with `q` the best matches first."""
    return {"ops": op_summaries(q, family)}


@router.get("/ops/{name}", response_model=OpDescription, tags=["ops"])
def get_op(name: str) -> Any:
    """An op's schema, gradient wiring and example."""
    return describe_op(find(name))


@router.get("/models", response_model=ModelList, tags=["models"])
def list_models(request: Request) -> Any:
    """The models that are loaded."""
    return {"models": [model_summary(model) for model in request.app.catalogue.models.values()]}


@router.get("/models/{name}", response_model=ModelDescription, tags=["models"])
def get_model(request: Request, name: str) -> Any:
    """A model's inputs and outputs."""
    return describe_model(find_model(request.app.catalogue.models, name))
