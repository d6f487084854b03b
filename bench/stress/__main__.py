import argparse
import sys
import time

from bench.stress import fuzzing, load, replicas
from bench.stress.outcome import Effort

SCENARIOS = {
    "soak": load.soak,
    "flood": load.flood,
    "busy": load.busy,
    "graphs": load.graphs,
    "reloads": load.reloads,
    "replicas": replicas.replicas,
    "decoders": fuzzing.decoders,
    "ops": fuzzing.ops,
    "document": fuzzing.document,
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.stress", description="Stress the service and check every reply.")
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"any of {', '.join(SCENARIOS)}; default: all")
    parser.add_argument("--short", action="store_true", help="a few seconds of each, to see that it works")
    parser.add_argument("--fuzz-seconds", type=int, help="for each of decoders and ops; default: 600, or 10 if short")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"there is no scenario {min(unknown)!r}; they are {', '.join(SCENARIOS)}")
    effort = Effort(arguments.short, arguments.fuzz_seconds or (10 if arguments.short else 600), arguments.seed)

    print("| scenario | load | result | passed | seconds |\n| --- | --- | --- | --- | --- |", flush=True)
    failed = False
    for name in arguments.scenarios or SCENARIOS:
        started = time.monotonic()
        given, result, faults = SCENARIOS[name](effort)
        seconds = time.monotonic() - started
        print(f"| `{name}` | {given} | {result} | {'no' if faults else 'yes'} | {seconds:.0f} |", flush=True)
        for fault in faults[:30]:
            print(f"{name}: {fault}", file=sys.stderr)
        failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
