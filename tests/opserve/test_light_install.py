"""The wheel that `pip install ./client` builds holds the client, and asks for what it imports and no more."""

import ast
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import opserve
from tests.serving import ROOT

CALL = """
import sys
sys.path.insert(0, sys.argv[1])
from opserve import Client

with Client(sys.argv[2]) as client:
    print(client.op("Mul").gradient(2, 5).gradients["A"], client.model("dense")([[0, 0, 0]]))
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    built, site = tmp_path_factory.mktemp("built"), tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", built]
    subprocess.run(command, cwd=ROOT / "client", check=True, capture_output=True)
    with zipfile.ZipFile(*built.iterdir()) as wheel:
        wheel.extractall(site)
    return PathDistribution(*site.glob("*.dist-info"))


def needs(package, extra=""):
    listed = map(Requirement, package.requires or ())
    return {each.name for each in listed if not each.marker or each.marker.evaluate({"extra": extra})}


def with_their_own_needs(names):
    return {found for name in names for found in {name} | with_their_own_needs(needs(distribution(name)))}


def test_it_holds_the_clients_source_and_nothing_else(installed):
    files = {Path(file) for file in installed.files if not file.parts[0].endswith(".dist-info")}
    source = [*ROOT.glob("opserve/**/*.py"), ROOT / "opserve/py.typed"]
    assert files == {file.relative_to(ROOT) for file in source}
    assert all(installed.locate_file(file).read_bytes() == (ROOT / file).read_bytes() for file in files)
    assert installed.version == opserve.__version__
    assert not installed.entry_points


def test_it_asks_for_what_it_imports(installed):
    imported = set()
    for file in ROOT.glob("opserve/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    frameworks = {"torch", "jax"}
    # httpx brings httpcore, which is listed only to bound its version.
    asked = {name.replace("-", "_") for name in needs(installed)} - {"httpcore"}
    assert asked == imported - sys.stdlib_module_names - {"opserve"} - frameworks
    assert all(needs(installed, extra) - needs(installed) == {extra} for extra in frameworks)


def test_the_full_install_has_all_that_the_client_needs():
    full, light = (tomllib.loads((ROOT / at / "pyproject.toml").read_text())["project"] for at in (".", "client"))
    # The service needs a newer NumPy.
    assert {Requirement(each).name for each in {*light["dependencies"]} - {*full["dependencies"]}} == {"numpy"}
    assert light["optional-dependencies"].items() <= full["optional-dependencies"].items()


def test_it_calls_a_server_with_only_those_packages_in_sight(installed, server, tmp_path):
    for package in [installed, *map(distribution, with_their_own_needs(needs(installed)))]:
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (tmp_path / top).symlink_to(package.locate_file(top))
    called = subprocess.run([sys.executable, "-IS", "-c", CALL, tmp_path, server.url], capture_output=True, text=True)
    assert called.stdout == "5.0 [[0. 0.]]\n", called.stderr
