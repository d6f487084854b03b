"""`opserve check`."""

from app.cli.failure import CommandError, printable
from app.cli.terminal import print_json, print_table, with_progress
from ops.core.sample import Draw
from ops.core.schema import Op
from ops.testing.checks import CHECKS
from ops.testing.expecting import CheckError


def check_ops(ops: list[Op], seed: int, as_json: bool) -> None:
    failures = {op.name: _failures(op, seed) for op in with_progress(ops)}
    if as_json:
        listed = [{"name": name, "passed": not failed, "failures": failed} for name, failed in failures.items()]
        print_json({"checks": list(CHECKS), "ops": listed})
    else:
        rows = [(name, f"FAILED {', '.join(failed)}" if failed else "passed") for name, failed in failures.items()]
        print_table(("op", "checks"), rows)
        for failed in failures.values():
            for check, message in failed.items():
                print(f"\n{check}: {printable(message)}")
    if count := sum(map(bool, failures.values())):
        raise CommandError(f"{count} of {len(ops)} op(s) failed.")


def _failures(op: Op, seed: int) -> dict[str, str]:
    failures = {}
    for name, check in CHECKS.items():
        try:
            check(op, Draw(seed))
        except CheckError as error:
            failures[name] = str(error)
        except Exception as error:  # A plug-in's samples are its own code, and may raise anything.
            failures[name] = f"{op.name} failed with {type(error).__name__}: {error}"
    return failures
