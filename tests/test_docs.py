"""Runs the examples of each page in order, in a folder that holds only `examples`, against a live server.

A block fenced as `sh` or `python` is run. One with `title="name"` is saved under that name instead.
`json output` holds fields of what the block before it printed, and `text output` its last lines.
"""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.serving import ROOT, environment

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r'^```(\w+)( output)?(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def rounded(text):
    return json.loads(text, parse_float=lambda number: f"{float(number):.13g}")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("^```(sh|python)", page.read_text(), re.M)], ids=lambda page: page.name
)
def test_examples_run(page, server, tmp_path):
    command = tmp_path / "bin/opserve"
    command.parent.mkdir()
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m app "$@"\n')
    command.chmod(0o755)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(command.parent), os.path.dirname(sys.executable), os.environ["PATH"]])
    variables = environment() | {"PYTHONPATH": str(ROOT), "PATH": path}
    printed = script = ""
    for language, is_output, title, code in BLOCK.findall(
        page.read_text().replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
    ):
        if title:
            (tmp_path / title).write_text(code)
        elif is_output and language == "text":
            assert printed.endswith(code)
        elif is_output:
            expected = rounded(code)
            assert {field: rounded(printed).get(field) for field in expected} == expected
        elif language in ("sh", "python"):
            # Python blocks build on each other.
            script += code * (language == "python")
            runner = ["bash", "-euo", "pipefail", "-c", code] if language == "sh" else [sys.executable, "-c", script]
            done = subprocess.run(runner, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=120)
            assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
            printed = done.stdout


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]+\.\w+|(?=#))#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
