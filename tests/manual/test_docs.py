"""The manual's code runs, its links resolve, and its reference matches the package."""

import importlib
import inspect
import re
import shlex
import textwrap
import tomllib
from pathlib import Path

import pytest
import torch

import ensemble_torch as et
from ensemble_torch.agents.kinds import KINDS
from ensemble_torch.lab import cli
from ensemble_torch.lab.experiments import experiment, plan

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """Each fenced block, after enough empty lines that an error names the page's own line."""
    text = page.read_text("utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])
        for match in FENCE.finditer(text)
        if match[1] == language
    ]


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def each_page(language=None):
    pages = [page for page in PAGES if language is None or blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def anchors(page):
    """The headings' anchors, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def public_modules(name="et"):
    module = importlib.import_module("ensemble_torch" + name.removeprefix("et"))
    found = {name: module}
    for child in module.__all__:
        if inspect.ismodule(getattr(module, child)):
            found |= public_modules(f"{name}.{child}")
    return found


def listed(first_cell):
    """The code spans in the reference's rows that begin with this one."""
    lines = prose(ROOT / "docs" / "reference.md").splitlines()
    rows = [line for line in lines if line.startswith(f"| `{first_cell}` |")]
    return set(re.findall(r"`([^`]+)`", "".join(rows)))


MODULES = public_modules()


@each_page("python")
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), namespace)


def test_the_tutorials_stand_alone_and_are_short():
    for block in blocks(ROOT / "docs" / "tutorials.md", "python"):
        assert "import ensemble_torch as et" in block
        assert len(block.strip().splitlines()) < 40


@each_page("toml")
def test_experiment_files_are_accepted(page, tmp_path):
    for block in blocks(page, "toml"):
        if tomllib.loads(block).keys() >= {"environment", "agents"}:
            (tmp_path / "mine.toml").write_text(block, "utf-8")
            settings = experiment.load(tmp_path / "mine.toml")
            # Planning checks the agents' settings too, but needs any files that they name.
            if "path" not in settings.environment and ".py:" not in block:
                plan.make_plan(settings)


@each_page("sh")
def test_commands_have_these_flags(page):
    script = "".join(blocks(page, "sh")).replace("\\\n", "")
    for arguments in re.findall(r"(?m)^(?:\S*/)?ensemble-torch (?!.*--help)(.*)", script):
        cli._parser().parse_args(shlex.split(arguments, comments=True))


@each_page()
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@each_page()
def test_named_tests_exist(page):
    suite = "".join(file.read_text("utf-8") for file in ROOT.glob("tests/*/test_*.py"))
    assert not [n for n in re.findall(r"`(test_\w+)`", prose(page)) if f"def {n}(" not in suite]


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_is_in_the_reference_and_has_a_docstring(name):
    own = {child for child in MODULES[name].__all__ if f"{name}.{child}" not in MODULES}
    assert own <= listed(name)
    assert [child for child in own if not getattr(MODULES[name], child).__doc__] == []


def test_the_manual_has_the_agents_methods_and_the_commands():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    methods = {name for name in dir(et.EnsembleSampling) if not name.startswith("_")}
    assert [
        n for n in methods - {"transient", "restored"} if not re.search(f"[`.]{n}", manual)
    ] == []
    assert all(listed(command) for command in cli.COMMANDS)


def test_the_manual_says_which_agents_refuse_an_optimizer():
    refusing = set()
    for kind, make in KINDS.items():
        if isinstance(make, type) and issubclass(make, et.agents.ModelAgent):
            try:
                et.OnlineAgent(make(head="mlp", optimizer=torch.optim.Adam), 2, 3)
            except ValueError as error:
                refusing |= {kind} if "optimizer=" in str(error) else set()
    (sentence,) = re.findall(r"(?m)^- (.*) no `optimizer`", prose(ROOT / "docs" / "baselines.md"))
    assert refusing == set(re.findall(r'`"(.*?)"`', sentence))


def test_calvera_has_an_extra_of_its_own():
    """It brings a torchvision that fails beside a CPU build of torch."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert [n for n, own in project["optional-dependencies"].items() if "calvera" in own] == [
        "calvera"
    ]
