"""Paired comparisons, and the tables and figures made of them."""

import re

import pytest
import run_folders
import scipy.stats
from matplotlib.figure import Figure
from run_folders import FIXTURES, LINEAR, small

from ensemble_torch.lab import load_results, run_experiment, write_report
from ensemble_torch.lab.cli import main
from ensemble_torch.lab.results import comparison, plots, style, typesetting

quick = run_folders.quick
pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(plots, "panels", lambda *arguments: None)


def cells(markdown):
    return [line[2:-2].split(" | ") for line in markdown.splitlines()[2:] if line.startswith("|")]


def test_a_difference_is_the_paired_t_interval(tmp_path):
    run_experiment(small(runs=12), tmp_path)
    (problem,) = comparison.problems([tmp_path])
    found = comparison.difference(problem.agents["es"], problem.agents["ts"], 12)
    runs = load_results(tmp_path).runs.pivot(index="run", columns="agent", values="regret")
    expected = scipy.stats.ttest_rel(runs.es, runs.ts).confidence_interval()
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(expected)


def test_the_command_writes_tables_and_figures(tmp_path, capsys):
    agents = small()["agents"] | {"uniform": {"kind": "uniform"}}
    grid = {"agents.es.members": [20, 30], "environment.noise_std": [0.2, 0.5]}
    run_experiment(small(runs=20, agents=agents, sweep=grid, calibration=True), tmp_path)
    assert main(["report", str(tmp_path), "--baseline", "ts"]) == 0
    out = tmp_path / "report"
    table = cells((out / "table.md").read_text(encoding="utf-8"))
    assert [row[0] for row in table[::4]] == ["linear noise_std=0.2", "linear noise_std=0.5"]
    assert [row[1] for row in table[:4]] == ["es (members=20)", "es (members=30)", "ts", "uniform"]
    assert [row[5] for row in table[2:4]] == ["baseline", "worse"]
    assert (out / "table.tex").read_text().count(r"\\") == 1 + len(table) == 9
    for name in ("regret", "coverage"):
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert b"Type3" not in (out / f"{name}.pdf").read_bytes()
    assert main(["report", str(tmp_path), "--baseline", "es"]) == 2
    assert "choose from: es (members=20); es (members=30); ts" in capsys.readouterr().err


def test_folders_are_paired_only_where_they_drew_the_same_problems(tmp_path, no_figures):
    greedy = {"es": {"kind": "greedy"}, "ts": {"kind": "ts"}}
    experiments = {"a": small(), "b": small(agents=greedy), "c": small(seed=1)}
    for name, experiment in experiments.items():
        run_experiment(experiment, tmp_path / name)
    table = cells(write_report([tmp_path / name for name in experiments], "ts", tmp_path / "out"))
    assert [row[:2] for row in table] == [
        ["linear seed=0", "es"],
        ["", r"es \[b\]"],
        ["", "ts"],
        ["linear seed=1", "es"],
        ["", "ts"],
    ]


def test_a_released_folder_is_compared_without_pairing(tmp_path, no_figures):
    table = cells(write_report(FIXTURES / "sweep-v1", out=tmp_path))
    assert [row[0] for row in table] == ["linear", "", "bernoulli", ""]
    assert all(row[5].endswith("(unpaired)") for row in table[1::2])


def test_an_agent_keeps_its_colour_in_every_panel(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(style, "save", lambda figure, *rest, **more: figures.append(figure))
    run_experiment(small(steps=3), tmp_path / "a")
    agents = {"greedy": {"kind": "greedy"}, "ts": {"kind": "ts"}}
    run_experiment(
        small(steps=3, environment=LINEAR | {"actions": 5}, agents=agents), tmp_path / "b"
    )
    write_report([tmp_path / "a", tmp_path / "b"])
    (figure,) = figures
    looks = {(line.get_label(), line.get_color()) for axes in figure.axes for line in axes.lines}
    assert len(figure.axes) == 2 and len(looks) == len({colour for _, colour in looks}) == 3


def test_names_stay_text_in_both_tables():
    row = typesetting.Row("p", r"[a]|*b*_$\input{x}&ε--", "1,234.5 ± 1.0", "", "", "")
    assert r"\[a\]\|\*b\*\_\$\\input{x}\&ε--" in typesetting.markdown([row], "")
    line = typesetting.latex([row], "").splitlines()[-3]
    assert line.count(" & ") == 8 and r"$1{,}234.5 \pm 1.0$" in line and line.isascii()
    assert r"\input" not in line and "--" not in line


def test_run_says_which_differences_are_noise(tmp_path, capsys):
    lines = ["steps = 30", 'environment.kind = "linear"', "[agents]"]
    lines += [f'{n}.kind = "{kind}"' for n, kind in {"a": "ts", "b": "ts", "c": "uniform"}.items()]
    (tmp_path / "e.toml").write_text("\n".join(lines))
    assert main(["run", str(tmp_path / "e.toml"), "--out", str(tmp_path / "out")]) == 0
    assert re.search(r" a .*lowest.*\n.* b .*within noise.*\n.* c .*worse", capsys.readouterr().out)


def test_a_run_and_its_report_name_what_each_agent_took(tmp_path, capsys, no_figures):
    agents = {"default": '"es"', "known": '"es", noise_std = 1', "ucb": '"neural-ucb"'}
    lines = ["steps = 3", "runs = 2", 'environment.kind = "wheel"', "[agents]"]
    lines += [f'{name} = {{head = "mlp", kind = {kind}}}' for name, kind in agents.items()]
    (tmp_path / "e.toml").write_text("\n".join(lines))
    assert main(["run", str(tmp_path / "e.toml"), "--out", str(tmp_path / "out")]) == 0
    assert re.search(r" default .* mlp 64 +last-layer +auto\n", capsys.readouterr().out)
    assert {row[1]: tuple(row[6:]) for row in cells(write_report(tmp_path / "out"))} == {
        "default": ("mlp 64", "last-layer", "auto"),
        "known": ("mlp 64", "adam", "auto"),
        "ucb": ("mlp 64", "adam", ""),
    }


@pytest.mark.parametrize("file", ["curves.csv", "runs.csv"])
@pytest.mark.parametrize("damage", [lambda t: t.replace(",", ";"), lambda t: t[: t.rindex("ts,")]])
def test_a_damaged_file_is_named(tmp_path, file, damage):
    run_experiment(small(steps=3), tmp_path)
    (tmp_path / file).write_text(damage((tmp_path / file).read_text()))
    with pytest.raises(ValueError, match=f"{file} is damaged"):
        load_results(tmp_path)


def test_a_font_is_found_for_a_name_or_its_lack_is_told(tmp_path):
    figure = Figure((1, 1))
    rare = figure.text(0, 0, "\N{MATHEMATICAL BOLD SCRIPT CAPITAL A}")  # matplotlib's STIX has it.
    style.save(figure, [rare], tmp_path / "figure.png")
    assert len(rare.get_fontfamily()) == 2
    with pytest.warns(UserWarning, match="no installed font has"):
        style.save(figure, [figure.text(0, 0, "\U0010fff0")], tmp_path / "figure.png")


def test_an_agent_with_no_result_is_named(tmp_path, no_figures):
    with pytest.raises(RuntimeError):
        run_experiment(small(agents={"bad": {"kind": "logistic-ts"}} | small()["agents"]), tmp_path)
    verdicts = {row[1]: row[5] for row in cells(write_report(tmp_path))}
    assert (verdicts["bad"], verdicts["es"]) == ("failed", "baseline")
    with pytest.raises(ValueError, match="no result for the baseline 'bad'"):
        write_report(tmp_path, baseline="bad")


def test_a_report_keeps_no_figure_of_an_earlier_one(tmp_path, monkeypatch):
    run_experiment(small(steps=3), tmp_path)
    for drawn in ["regret", "coverage"], ["regret"]:

        def sketch(folder, key, *others, drawn=drawn):
            if key in drawn:
                (folder / f"{key}.png").write_text(key)

        monkeypatch.setattr(plots, "panels", sketch)
        write_report(tmp_path)
        assert {file.stem for file in tmp_path.glob("report/*.png")} == set(drawn)
