"""The three fuzzers: atheris on the decoders, Hypothesis on the ops, Schemathesis on the document."""

import os
import re
import subprocess
import sys
import tempfile
import time

from app.settings import GIB
from bench.stress.capped import capped
from bench.stress.outcome import Effort, Outcome
from bench.stress.traffic import Tally
from ops.core.registry import all_ops
from tests.calling import client_of
from tests.serving import ROOT

CRASHES = ROOT / "build" / "stress"
# atheris's instrumentation keeps about 1 KB for each body, so the corpus passes from one process to the next.
SECONDS_PER_PROCESS = 30


def _fuzz_decoders(corpus: str, seconds: int, seed: int) -> subprocess.CompletedProcess[str]:
    options = {
        "max_total_time": seconds,
        "seed": seed,
        "max_len": 4096,
        "rss_limit_mb": 2048,
        "timeout": 60,
        "artifact_prefix": f"{CRASHES}/",
        "print_final_stats": 1,
    }
    command = [sys.executable, "-m", "bench.stress.decoder_target", corpus]
    command += [f"-{name}={value}" for name, value in options.items()]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")


def decoders(effort: Effort) -> Outcome:
    CRASHES.mkdir(parents=True, exist_ok=True)
    runs, faults = 0, []
    with tempfile.TemporaryDirectory() as corpus:
        for done in range(0, effort.fuzz_seconds, SECONDS_PER_PROCESS):
            seconds = min(SECONDS_PER_PROCESS, effort.fuzz_seconds - done)
            ended = _fuzz_decoders(corpus, seconds, 100_000 * effort.seed + done + 1)
            runs += int(found[1]) if (found := re.search(r"number_of_executed_units: (\d+)", ended.stdout)) else 0
            if ended.returncode:
                faults.append(ended.stdout[-4000:])
                break
    given = f"atheris for {effort.fuzz_seconds} s on JSON, msgpack, gzip and `/v2` bodies"
    return Outcome(given, f"{runs:,} bodies; {len(faults)} faults", faults)


def ops(effort: Effort) -> Outcome:
    from bench.stress.op_calls import LIMITS, try_op

    until, tally = time.monotonic() + effort.fuzz_seconds, Tally()
    with capped(2 * GIB, **LIMITS) as running, client_of(running.server) as client:
        round, faulty = 0, set()
        while round == 0 or time.monotonic() < until:
            for op in all_ops():
                if op not in faulty and (round == 0 or time.monotonic() < until):
                    found = try_op(client, op, 3 if round == 0 else 30, 1000 * effort.seed + round)
                    tally += found
                    if found.faults:
                        faulty.add(op)
            round += 1
        faults = tally.faults + running.faults()
    return Outcome(f"Hypothesis for {effort.fuzz_seconds} s on all {len(all_ops())} ops", str(tally), faults)


def document(effort: Effort) -> Outcome:
    """The test suite's own Schemathesis test, which there covers only a sample of the ops."""
    command = [sys.executable, "-m", "pytest", "-q", "tests/app/test_openapi.py", "-k", "schemathesis"]
    variables = {"WHOLE_DOCUMENT": "1", "DOCUMENT_PART": "1/100" if effort.short else "1/1"}
    ended = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    faults = [ended.stdout[-6000:] + ended.stderr] if ended.returncode else []
    given = f"Schemathesis, valid and invalid calls, on {'every hundredth' if effort.short else 'every'} path"
    return Outcome(given, "a fault" if faults else "no 500, and no reply that breaks the document", faults)
