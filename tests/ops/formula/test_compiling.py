"""When loops are compiled, and what is kept of them."""

import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from ops.formula import compiling as compiler
from ops.formula import fused, machine
from ops.formula.compiling import compiling, wait_for_compiler
from ops.inprocess import run


@pytest.fixture
def compiled(monkeypatch):
    """The thread of each compilation from here on."""
    threads, real = [], machine.compiled

    def recording(*args):
        threads.append(threading.current_thread())
        return real(*args)

    wait_for_compiler()
    monkeypatch.setattr(machine, "compiled", recording)
    return threads


def test_a_loop_that_runs_often_is_compiled_once_on_another_thread(compiled):
    function, x = fused(lambda x: np.tanh(x) * np.cos(x) - x), np.linspace(-3, 3, 50_000, dtype=np.float32)
    with compiling("when it pays"):
        first = function(x[:9])
        assert not compiled
        for _ in range(200):
            function(x)
        wait_for_compiler()
        assert function(x[:9]).tobytes() == first.tobytes()
    assert len(compiled) == 1
    assert threading.current_thread() not in compiled


@compiling("at once")
def test_new_sizes_and_attribute_values_share_one_loop(compiled):
    for size in range(2, 60):
        x = np.linspace(-2, 2, size, dtype=np.float32)
        np.testing.assert_allclose(
            run("Elu", x, alpha=size + 0.3)[0], np.where(x < 0, (size + 0.3) * np.expm1(x), x), 1e-6
        )
    assert len(compiled) <= 1


@compiling("at once")
def test_old_code_makes_room_for_new_and_comes_back_when_needed(compiled, monkeypatch):
    monkeypatch.setattr(compiler, "CODE_BYTES", 200_000)
    functions = [fused(lambda x, n=n: sum([np.floor(x + k + 0.5) for k in range(n)], x)) for n in range(1, 9)]
    for n, function in [*enumerate(functions, 1), (1, functions[0])]:
        assert function(np.zeros(3)).tolist() == [n * (n - 1) / 2] * 3
    assert len(compiled) == 9


LOADS_LLVM = """
import atexit, sys
from app.cli import main
atexit.register(lambda: print("llvmlite.binding" in sys.modules, file=sys.stderr))
main()
"""


@pytest.mark.parametrize("arguments", [["--help"], ["gradient", "Gelu", json.dumps([0.5] * 100)]])
def test_a_small_command_does_not_load_llvm(arguments):
    done = subprocess.run([sys.executable, "-c", LOADS_LLVM, *arguments], capture_output=True, text=True, check=True)
    assert done.stderr.strip() == "False"


BUSY = """
import os, sys, numpy as np
from ops.formula.compiling import wait_for_compiler
from ops.inprocess import run

def work(name):
    x = np.linspace(0.1, 3, 1 << 20, dtype=np.float32)
    results = {run(name, x)[0].tobytes() for _ in range(12)}
    assert len(results) == 1

work("Gelu")
if not (child := os.fork()):
    work("Mish")
    wait_for_compiler()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
print("llvmlite.binding" in sys.modules)
work("Softplus")
"""


@pytest.mark.parametrize("setting", ["true", "false"])
def test_a_fork_and_an_exit_may_come_while_compiling_unless_that_is_turned_off(setting):
    environment = os.environ | {"OPSERVE_COMPILE": setting}
    done = subprocess.run([sys.executable, "-c", BUSY], env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.strip()) == (0, setting.title()), done.stderr


@compiling("at once")
@pytest.mark.parametrize(("rounds", "loops"), [(3, 1), (200, 0)])
def test_a_formula_of_very_many_passes_over_a_row_stays_with_numpy(compiled, rounds, loops):
    def shrunk(x):
        for _ in range(rounds):
            x = x - np.mean(x, -1, keepdims=True) / 64
        return x

    x = np.linspace(0, 3, 60).reshape(3, 20)
    np.testing.assert_allclose(fused(shrunk)(x), shrunk(x), atol=1e-12)
    assert len(compiled) == loops


SMALL_STACK = """
import sys, threading
import numpy as np
from ops.formula import fused
from ops.formula.compiling import compiling

def sines(x):
    for _ in range(int(sys.argv[1])):
        x = np.sin(x)
    return x

function, x = fused(sines), np.linspace(0, 1, 100)
with compiling("at once"):
    function(x)
threading.stack_size(2 << 20)
threading.Thread(target=lambda: print(np.allclose(function(x), sines(x)))).start()
"""


@pytest.mark.parametrize("count", ["230", "2000"])
def test_a_long_loop_fits_the_stack_that_glibc_gives_a_thread_where_no_limit_is_set(count):
    done = subprocess.run([sys.executable, "-c", SMALL_STACK, count], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "True\n")
