"""The `run` and `demo` commands, as a user types them."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest
import run_folders
from run_folders import results

from ensemble_torch.lab.cli import COMMANDS, main
from ensemble_torch.lab.commands import console

quick = run_folders.quick

TOP = "steps = 30\nruns = 4\n"
ENVIRONMENT = '[environment]\nkind = "linear"\n'
AGENT = '[agents.es]\nkind = "es"\n'
GOOD = TOP + ENVIRONMENT + AGENT


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *flags):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "mine.toml").write_bytes(data)
        return main(["run", "mine.toml", *flags])

    return run


def agents(out):
    return json.loads((out / "summary.json").read_text())["agents"]


def test_help_loads_no_heavy_library():
    program = (
        "import sys\n"
        "from ensemble_torch.lab.cli import main\n"
        "try: main(['--help'])\n"
        "finally: print({'torch', 'numpy', 'pandas', 'matplotlib'} & set(sys.modules))\n"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.endswith("set()\n")
    assert all(command in printed for command in COMMANDS)


def test_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.strip() == importlib.metadata.version("ensemble-torch")


def test_run_shows_a_bar_a_table_and_the_next_command(run, tmp_path, capsys):
    assert run(GOOD, "--steps", "20") == 0
    (out,) = (tmp_path / "runs").glob("mine-*")
    printed, result = capsys.readouterr(), agents(out)["es"]
    assert "0%|" in printed.err
    assert f"{result['regret']:.2f} ± {result['regret_se']:.2f}" in printed.out
    assert f"tensorboard --logdir runs/{out.name}" in printed.out
    expected = {"es", "experiment.json", "curves.csv", "runs.csv", "regret.png", "summary.json"}
    assert {path.name for path in out.iterdir()} == expected

    assert run(GOOD, "--resume") == 2, "it finds the latest folder, which had other steps"
    assert "steps was 20 and is now 30" in capsys.readouterr().err


def test_a_file_saved_on_windows_gives_the_same_result(run, tmp_path, quick):
    assert run(GOOD, "--out", "clean") == 0
    assert run(GOOD.replace("\n", "\r\n").encode("utf-8-sig"), "--out", "windows") == 0
    assert results(tmp_path / "clean") == results(tmp_path / "windows")


def test_a_table_gets_the_default_comparison(tmp_path, monkeypatch, capsys, quick):
    (tmp_path / "data").mkdir()
    lines = [f"{n / 7};{'uv'[n % 2]};{'ab'[n % 2]}" for n in range(30)]
    (tmp_path / "data" / "t.csv").write_text("\n".join(["size;sort;answer", *lines]))
    monkeypatch.chdir(tmp_path)
    flags = ["--steps", "20", "--runs", "2", "--out"]
    assert main(["run", "data/t.csv", "--label", "answer", *flags, "flags"]) == 0
    assert "30 rows" in capsys.readouterr().out
    assert list(agents(tmp_path / "flags")) == ["es-mlp", "es-linear", "greedy"]

    table = 'environment = { kind = "table", path = "t.csv", label = "answer" }\n'
    (tmp_path / "data" / "t.toml").write_text(table + AGENT)
    assert main(["run", "data/t.toml", *flags, "file"]) == 0, "a path starts at the file"
    assert agents(tmp_path / "file")["es"] == agents(tmp_path / "flags")["es-linear"]


SWEEP = GOOD + "[sweep]\n"
HUNDREDS = list(range(1, 201))
MISTAKES = [
    ("step = 5\n" + GOOD, [], "unknown experiment key 'step'; choose from: steps, runs"),
    (GOOD + "member = 3", [], "[agents.es]: unknown agent setting 'member'; choose from:"),
    (GOOD + "members = 2.5", [], "members must be a whole number"),
    (GOOD + 'head = "nlp"', [], "unknown head 'nlp'; choose from: linear, mlp"),
    (GOOD + "[agents.ts]", [], '[agents.ts]: add a line kind = "..."; choose from: es, ts'),
    (GOOD + '[agents.ES]\nkind = "ts"', [], "more than letter case"),
    (GOOD + '[agents."a\\nb"]\nkind = "ts"', [], "printable characters"),
    (GOOD.replace("linear", "linaer"), [], "choose from: linear, drifting, wheel"),
    (ENVIRONMENT + "prior_cov = -1\n" + AGENT, [], "[environment]: prior_cov must be positive"),
    (ENVIRONMENT, [], "needs the table [agents.NAME]"),
    ("", [], "needs the table [environment]"),
    ("mismatch = true\n" + GOOD.replace("linear", "wheel"), [], "needs an exact posterior"),
    ("seed = 2024-01-02\n" + GOOD, [], "seed must be a number"),
    (GOOD.replace('"es"', "es"), [], "mine.toml is not valid TOML: Invalid value (at line 6"),
    (GOOD.encode("utf-16"), [], "save it as UTF-8"),
    (GOOD, ["--steps", "0"], "steps must be a whole number of at least 1"),
    (GOOD, ["--steps", str(10**30)], "the limit is 10,000,000,000"),
    (GOOD, ["--runs", str(10**30)], "the limit is 1,000,000"),
    (GOOD, ["--workers", "0"], "workers must be a whole number"),
    (GOOD, ["--device", "gpu"], "choose from: cpu, cuda"),
    (GOOD, ["--label", "y"], "set them under [environment]"),
    (GOOD, ["--resume"], "there is no runs/mine-<time> to resume"),
    (GOOD, ["--out", "mine.toml"], "already exists"),
    (SWEEP + '"agents.es.members" = [3, 0]', [], "[agents.es] with members=0: members must"),
    (SWEEP + '"agents.se.members" = [3]', [], "it names no agent; choose from: es"),
    (SWEEP + "seed = 3", [], "needs a list of values for seed"),
    (SWEEP + "seed = [3]", ["--seed", "1"], "sweeps seed, so it cannot also be overridden"),
    (SWEEP + f"seed = {HUNDREDS}\nruns = {HUNDREDS}", [], "40,000 cells, and the limit is 10,000"),
]


@pytest.mark.parametrize(("content", "flags", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_gets_one_line_before_any_work(run, tmp_path, capsys, content, flags, message):
    assert run(content, *flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["mine.toml"]


@pytest.mark.parametrize(("file", "message"), [("no.toml", "No such file"), ("a.csv", "--label")])
def test_a_wrong_file_is_named(tmp_path, capsys, file, message):
    assert main(["run", str(tmp_path / file)]) == 2
    error = capsys.readouterr().err
    assert file in error
    assert message in error


def test_a_failed_agent_gives_a_failing_status(run, tmp_path, capsys, quick):
    wild = '[agents.wild]\nkind = "es"\nsolver = { kind = "sgd", learning_rate = 1e12 }'
    assert run(GOOD + wild, "--out", "out") == 1
    assert "error: wild failed" in capsys.readouterr().err
    assert "Traceback" in (tmp_path / "out" / "wild" / "error.txt").read_text()


def test_the_demo_shows_what_it_claims(tmp_path, capsys):
    def beats(better, worse):
        error = (better["regret_se"] ** 2 + worse["regret_se"] ** 2) ** 0.5
        return worse["regret"] - better["regret"] > 2 * error

    assert main(["demo", "--out", str(tmp_path)]) == 0
    assert f"--logdir {tmp_path}" in capsys.readouterr().out
    linear, wheel = agents(tmp_path / "linear"), agents(tmp_path / "wheel")
    assert beats(linear["es-3"], linear["es-1"])
    assert beats(linear["es-30"], linear["es-3"])
    assert linear["es-30"]["regret"] == pytest.approx(linear["thompson"]["regret"], rel=0.25)
    assert beats(wheel["neural-es"], wheel["neural-greedy"])
    noisy = agents(tmp_path / "noisy")
    assert beats(noisy["default"], noisy["greedy"])


def test_the_printed_command_is_quoted_for_windows(monkeypatch, capsys):
    monkeypatch.setattr(console, "sys", SimpleNamespace(platform="win32", executable="python"))
    console.print_hint(PureWindowsPath(r"runs\my run"))
    assert r'--logdir "runs\my run" --host' in capsys.readouterr().out
