"""Python and the `opserve` command, each in a process of its own."""

import subprocess
import sys

from tests.serving import ROOT, environment


def python(*arguments, cwd=ROOT, path=(), **settings):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment(**settings) | {"PYTHONPATH": ":".join(map(str, [ROOT, *path]))},
        capture_output=True,
        text=True,
        timeout=60,
    )


def opserve(*arguments, **options):
    return python("-m", "app", *arguments, **options)
