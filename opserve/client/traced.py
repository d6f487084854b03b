"""A NumPy function as a target. It is traced once for each set of dtypes and shapes that it is called with."""

import copy
import inspect
from collections.abc import Callable, Coroutine, Generator, Hashable, Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec
import numpy as np

from opserve.client.errors import ArgumentError, InvalidRequestError
from opserve.client.replies import Identities, read_document, read_plan
from opserve.client.requests import Spec, node, request_body
from opserve.client.targets import (
    Ask,
    Gradients,
    Graph,
    Message,
    Op,
    Outputs,
    Planned,
    Reader,
    Target,
    Values,
    recorder,
)
from opserve.dtypes import FLOAT64, FLOATS, parse_dtype
from opserve.tracing import arranging, sums  # noqa: F401
from opserve.tracing.symbols import Recording, Symbol, holds_symbols, named, untraceable

AnyTarget = Target[Any, Any, Any, Any]

_KEPT_TRACES = 64
_OF_A_GRADIENT = {"output_grads", "jacobian", "hessian", "gradients_only"}


class _Trace(NamedTuple):
    nodes: list[dict[str, Any]]
    constants: dict[str, Any]
    outputs: list[str]
    models: Identities
    """As they were when their outputs' dtypes and shapes were asked for."""


class _Identified(msgspec.Struct):
    models: Identities = {}


class _UnansweredError(BaseException):
    """NumPy code cannot await. It is left, and run again once the reply has come."""

    def __init__(self, key: Hashable, reply: Coroutine[Any, Any, Any]) -> None:
        self.key, self.reply = key, reply


class Traced(Target[Values, Outputs, Gradients, Planned]):
    def __init__(self, ask: Ask, function: Callable[..., Any], awaited: bool) -> None:
        super().__init__(ask, "/v1/graph", {})
        self._function = function
        self._awaited = awaited
        self._traces: dict[Hashable, _Trace] = {}

    def __repr__(self) -> str:
        return f"<opserve trace of {getattr(self._function, '__name__', 'a function')}>"

    def _send(self, path: str, message: Message, read: Reader) -> Any:
        steps = self._steps(path, message, read)
        if self._awaited:
            return _awaiting(steps)
        try:
            reply = None
            while True:
                reply = steps.send(reply)
        except StopIteration as done:
            return done.value

    def _steps(self, path: str, message: Message, read: Reader) -> Generator[Any, Any, Any]:
        """Yields what the client's `ask` gives, and is sent the reply."""
        inputs, bare, call = _bound(self._function, message["inputs"])
        specs = {name: Spec(np.dtype(x.dtype), tuple(x.shape)) for name, x in inputs.items()}
        key = (*specs.items(), *bare)
        if (trace := self._traces.get(key)) is not None:
            # After a reload, a model's outputs may have other dtypes or shapes than were traced.
            try:
                models, answer = yield self._request(path, message, read, inputs, trace)
                if models == trace.models:
                    return answer
            except InvalidRequestError:
                if not trace.models:
                    raise
        replies: dict[Hashable, Any] = {}
        while True:
            try:
                trace = _Tracing(self._ask, replies).of(call, specs, bare)
                break
            except _UnansweredError as question:
                replies[question.key] = yield question.reply
        self._traces[key] = trace
        for oldest in list(self._traces)[:-_KEPT_TRACES]:
            self._traces.pop(oldest, None)
        return (yield self._request(path, message, read, inputs, trace))[1]

    def _request(self, path: str, message: Message, read: Reader, inputs: Mapping[str, Any], trace: _Trace) -> Any:
        fields = {"outputs": trace.outputs, **message, "nodes": trace.nodes}
        if trace.constants and (path.endswith("/gradient") or not _OF_A_GRADIENT.isdisjoint(message)):
            fields.setdefault("wrt", [name for name, x in inputs.items() if np.dtype(x.dtype) in FLOATS])
        del fields["inputs"]
        fields["inputs"] = {**inputs, **trace.constants}
        return self._ask(path, fields, lambda body: (_models_of(body), read(body)))


async def _awaiting(steps: Generator[Any, Any, Any]) -> Any:
    try:
        waiting = next(steps)
        while True:
            try:
                reply = await waiting
            except InvalidRequestError as error:
                waiting = steps.throw(error)
            else:
                waiting = steps.send(reply)
    except StopIteration as done:
        return done.value


def _models_of(body: memoryview) -> Identities:
    return msgspec.msgpack.decode(body, type=_Identified).models


def _bound(function: Callable[..., Any], given: Any) -> tuple[dict[str, Any], list[str], Callable[..., Any]]:
    """The inputs by their parameters' names, those that are bare numbers, and the function of a dict of them."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*given) if type(given) is tuple else signature.bind(**given)
    except TypeError as error:
        raise ArgumentError(f"The traced function takes {signature}: {error}.") from None
    inputs: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            inputs |= {f"{name}_{k}": x for k, x in enumerate(value)}
        else:
            inputs |= value if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    bare = [name for name, x in inputs.items() if not (isinstance(x, Spec) or hasattr(x, "__array__"))]
    for name, x in inputs.items():
        if isinstance(x, Spec):
            inputs[name] = Spec(parse_dtype(x.dtype) if isinstance(x.dtype, str) else x.dtype, x.shape)
            continue
        array = np.asarray(x)
        is_number = name in bare and array.dtype.kind in "iu"
        inputs[name] = array.astype(FLOAT64 if is_number else array.dtype.newbyteorder("="), copy=False)
        named(inputs[name].dtype)

    def call(symbols: dict[str, Symbol]) -> Any:
        return function(*symbols.values()) if type(given) is tuple else function(**symbols)

    return inputs, bare, call


class _Tracing:
    """One run of the function. The server tells the dtypes and shapes that the targets in it give."""

    def __init__(self, ask: Ask, replies: dict[Hashable, Any]) -> None:
        self._ask, self._replies = ask, replies
        self._recording = Recording()
        self._models: Identities = {}

    def of(self, call: Callable[..., Any], specs: Mapping[str, Spec], bare: list[str]) -> _Trace:
        recording = self._recording
        # Each is read once as it is, so that one which is only compared has a gradient too.
        symbols = {
            name: recording.emit("Identity", [self._symbol(name, spec)], np.dtype(spec.dtype), spec.shape)
            for name, spec in specs.items()
        }
        for name in bare:
            symbols[name].is_bare = True
        token = recorder.set(self._called)
        try:
            results = _by_name(call(symbols))
            sources = [recording.lifted(result).name for result in results.values()]
        finally:
            recorder.reset(token)
            recording.is_open = False
        # The outputs are written last, since one may have the name of an input.
        kept = [node("Identity", source, recording.fresh()) for source in sources]
        renamed = [node("Identity", held["outputs"], name) for held, name in zip(kept, results, strict=True)]
        return _Trace([*recording.nodes, *kept, *renamed], recording.constants, list(results), self._models)

    def _asked(self, path: str, message: Message | None, read: Reader) -> Any:
        key = (path, message and b"".join(map(bytes, request_body(message))))
        if key not in self._replies:
            if inspect.iscoroutine(reply := self._ask(path, message, read)):
                raise _UnansweredError(key, reply)
            self._replies[key] = reply
        return self._replies[key]

    def _called(self, target: AnyTarget, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any] | None:
        """The outputs by name, or None if the call holds nothing traced."""
        by_name = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], dict) else {}
        if not holds_symbols([*arguments, *by_name.values(), *keywords.values()]):
            return None
        if repr(getattr(target._ask, "__self__", None)) != repr(getattr(self._ask, "__self__", None)):
            raise untraceable(f"{target}, which belongs to another server or kind of client,")
        message = target._message(arguments, dict(keywords), {})
        if refused := {"seed", "stop_gradients"}.intersection(message):
            raise untraceable(f"{refused.pop()} on {target}", "Give it to the traced function's own verb.")
        if holds_symbols(list((message.get("attrs") or {}).values())):
            raise untraceable(f"A traced value as an attribute of {target}")
        given = message["inputs"]
        if isinstance(target, Traced):
            return _by_name(target._function(*given) if type(given) is tuple else target._function(**given))
        if isinstance(target, Graph):
            return self._graph(target, message)
        described = None
        if not isinstance(target, Op) or type(given) is not tuple:
            described = self._asked(target._path, None, read_document)
            given = _in_order(target, given, described)
        name = unquote(target._path.rpartition("/")[2])
        if isinstance(target, Op):
            specs = self._planned(target, message, given)
            return self._node({"op": name, "attrs": copy.deepcopy(message.get("attrs"))}, given, specs, specs)
        assert described
        dtypes = {k: parse_dtype(port["dtype"]) for k, port in enumerate(described["inputs"])}
        given = tuple(x.astype(dtypes.get(k)) if getattr(x, "is_bare", False) else x for k, x in enumerate(given))
        specs = self._planned(target, {}, given)
        self._models[name] = {"model_version": described["version"], "model_revision": described["revision"]}
        if unknown := [name for name in message.get("outputs", ()) if name not in specs]:
            raise untraceable(f"{unknown[0]!r}, which is no output of {target},")
        return self._node({"model": name}, given, specs, message.get("outputs", specs))

    def _planned(self, target: AnyTarget, message: Message, given: Any) -> dict[str, Spec]:
        def spec(x: Any) -> Any:
            return Spec((x := self._recording.lifted(x)).dtype, x.shape) if holds_symbols(x) else x

        inputs = tuple(map(spec, given)) if type(given) is tuple else {name: spec(x) for name, x in given.items()}
        try:
            plan, models = self._asked(
                f"{target._path}/plan",
                {**message, "inputs": inputs},
                lambda body: (read_plan(body), _models_of(body)),
            )
        except InvalidRequestError as error:
            if error.code != "data_needed":
                raise
            raise untraceable(f"A shape in {target} that depends on traced values", error.detail) from None
        self._models |= models
        return dict(plan.outputs)

    def _name_of(self, x: Any) -> str | None:
        if x is None:
            return None
        if holds_symbols(x) or hasattr(x, "__array__"):
            return self._recording.lifted(x).name
        return self._recording.fed(copy.deepcopy(x))  # Bare numbers take the dtype that their node demands.

    def _symbol(self, name: str, spec: Spec) -> Symbol:
        return Symbol(self._recording, name, np.dtype(spec.dtype), spec.shape)

    def _node(self, head: Message, given: Any, specs: Mapping[str, Spec], wanted: Iterable[str]) -> dict[str, Any]:
        inputs, outputs = list(map(self._name_of, given)), {name: self._recording.fresh() for name in specs}
        self._recording.nodes.append({**head, "inputs": inputs, "outputs": list(outputs.values())})
        return {name: self._symbol(outputs[name], specs[name]) for name in wanted}

    def _graph(self, target: AnyTarget, message: Message) -> dict[str, Any]:
        """Its nodes are copied, under names of their own."""
        specs, recording = self._planned(target, message, message["inputs"]), self._recording
        prefix = f"{recording.fresh()}/"
        names = {name: self._name_of(x) for name, x in message["inputs"].items()}
        written: set[str] = set()
        for inner in message["nodes"]:
            reads = [
                x and (prefix + x if x in written or x not in names else names[x]) for x in inner.get("inputs") or ()
            ]
            written.update(inner["outputs"])
            recording.nodes.append({**inner, "inputs": reads, "outputs": [y and prefix + y for y in inner["outputs"]]})
        return {y: self._symbol(prefix + y if y in written else str(names[y]), spec) for y, spec in specs.items()}


def _in_order(target: AnyTarget, given: Any, described: Mapping[str, Any]) -> tuple[Any, ...]:
    if type(given) is tuple:
        return given
    names = [port["name"] for port in described["inputs"]]
    if names and described["inputs"][-1].get("variadic"):
        names[-1:] = [f"{names[-1]}_{k}" for k in range(len(given) - len(names) + 1)]
    if unknown := [name for name in given if name not in names]:
        raise ArgumentError(f"{target} has no input {unknown[0]!r}. Its inputs are {names}.")
    return tuple(given.get(name) for name in names)


def _by_name(results: Any) -> dict[str, Any]:
    if results is None:
        raise untraceable("A function that returns nothing")
    if isinstance(results, Mapping):
        return dict(results)
    if isinstance(results, tuple):
        return {f"output_{k}": result for k, result in enumerate(results)}
    return {"output": results}
