"""Imports run one way, in the order that docs/architecture.md gives, and heavy ones wait."""

import ast
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "ensemble_torch"
OPTIONAL = {"tensorboard", "tqdm", "pandas", "matplotlib"}


def documented_order():
    layers = (ROOT / "docs" / "architecture.md").read_text("utf-8").split("\n## ")[1]
    cells = [line.split("|")[2] for line in layers.splitlines() if line.startswith("|")]
    return re.findall(r"`(\w+)`", " ".join(cells))


def imported(source, package="ensemble_torch"):
    """The package's top-level parts that this source imports, inside functions too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    paths = [[*name.split("."), "__init__"] for name in names]
    return {path[1] for path in paths if path[0] == "ensemble_torch"} - {"__version__"}


def needs(part):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert files, f"{part} is not in the package"
    packages = {file: ".".join(file.relative_to(ROOT).parts[:-1]) for file in files}
    found = [imported(file.read_text("utf-8"), package) for file, package in packages.items()]
    return set().union(*found) - {part}


def loaded(*arguments):
    """The top-level modules that a new interpreter imports."""
    command = [sys.executable, "-X", "importtime", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip().split(".")[0] for line in lines}


ORDER = documented_order()


@pytest.mark.parametrize(
    ("source", "part"),
    [
        ("import ensemble_torch.lab.cli", "lab"),
        ("from ensemble_torch import lab", "lab"),
        ("def late():\n    from ensemble_torch.lab.cli import main", "lab"),
        ("from ..lab import cli", "lab"),
        ("import ensemble_torch as et", "__init__"),
    ],
)
def test_every_form_of_import_is_seen(source, part):
    assert imported(source, "ensemble_torch.heads") == {part}


def test_every_module_has_a_layer():
    parts = {file.relative_to(PACKAGE).parts[0] for file in PACKAGE.rglob("*.py")}
    parts = {part.removesuffix(".py") for part in parts} - {"__init__", "__main__"}
    assert sorted(parts) == sorted(ORDER)


@pytest.mark.parametrize("part", ORDER)
def test_imports_run_one_way(part):
    assert needs(part) <= set(ORDER[: ORDER.index(part)])


def test_the_reference_shares_no_code():
    assert not needs("reference")


def test_environments_and_agents_meet_only_in_a_task():
    assert needs("environments") <= set(ORDER[: ORDER.index("heads")])
    assert "environments" not in needs("agents")


def test_an_agent_loads_no_library_of_the_lab(tmp_path):
    program = f"""
import ensemble_torch as et
for head in et.LinearHead(2, 3), et.MLPHead(2, 3):
    agent = et.EnsembleSampling(head)
    agent.update(agent.act([1, 2]), 1.0)
    agent.save({str(tmp_path / "agent")!r})
    et.load({str(tmp_path / "agent")!r})
"""
    # torch takes tqdm if it can. With tqdm hidden, an import of ours would raise.
    modules = loaded("-c", "import sys; sys.modules['tqdm'] = None" + program)
    assert "torch" in modules
    assert not modules & (OPTIONAL - {"tqdm"})


def test_help_does_not_load_torch():
    modules = loaded("-m", "ensemble_torch", "--help")
    assert "argparse" in modules
    assert not modules & {"torch", *OPTIONAL}
