"""LLVM's text turned into machine code for this processor. Importing this loads LLVM."""

import ctypes
import functools
import platform
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from ops.formula.nest import Nest
from ops.formula.term import Term
from ops.formula.walk import Pattern

_ARGUMENTS = (ctypes.py_object, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p)


class Code(NamedTuple):
    run: Callable[..., None]
    run_briefly: Callable[..., None]
    """Keeps the interpreter's lock, which another thread might not give back for milliseconds."""
    run_bare: Callable[..., None]
    """As `run_briefly`, but converts nothing: the arrays must come as a `ctypes.py_object`."""
    size: int


class Host(NamedTuple):
    target: Any
    machine: Any
    register_bytes: int


@functools.cache
def host() -> Host | None:
    """LLVM's target for this processor, or None if it lacks an instruction that some exact step needs."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    # NPY_DISABLE_CPU_FEATURES turns AVX-512 off for us too.
    if {"AVX512F", "X86_V4"} & set(np.show_config("dicts")["SIMD Extensions"].get("not found", ())):
        features.update({name: False for name in features if name.startswith(("avx512", "avx10"))})
    if platform.machine() in ("aarch64", "arm64"):
        register_bytes = 16
    elif features.get("avx2") and features.get("f16c"):
        register_bytes = 64 if features.get("avx512bw") else 32
    else:
        return None
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(llvm.get_host_cpu_name(), features.flatten(), opt=2, jit=True)
    return Host(target, machine, register_bytes)


def compiled(results: Sequence[Term], pattern: Pattern) -> Code | None:
    if (found := host()) is None:
        return None
    text = Nest(results, pattern, found.register_bytes).text()
    # A context keeps every constant that it has seen, so each loop gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = found.machine.triple, str(found.machine.target_data)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(found.machine, llvm.create_pipeline_tuning_options()))
        image = found.machine.emit_object(module)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), found.target.create_target_machine(jit=True))
    engine.add_object_file(llvm.ObjectFileRef.from_data(image))
    engine.finalize_object()
    address = engine.get_function_address("loop")
    run, run_briefly = (kind(None, *_ARGUMENTS)(address) for kind in (ctypes.CFUNCTYPE, ctypes.PYFUNCTYPE))
    code = Code(run, run_briefly, ctypes.PYFUNCTYPE(None)(address), len(image))
    for function in code[:3]:
        function.engine = engine  # type: ignore[attr-defined]  # It owns the memory of the code.
    return code
