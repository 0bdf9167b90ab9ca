"""No file of the user's is changed, and every path means what the user meant."""

import shutil

import pandas as pd
import pytest
import run_folders
from run_folders import shown, small
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from torch.utils.tensorboard import SummaryWriter

import ensemble_torch as et
from ensemble_torch.lab import evaluate, load_results, run_experiment, write_report
from ensemble_torch.lab.cli import main
from ensemble_torch.lab.results import plots
from ensemble_torch.lab.tensorboard.charts import chart

quick = run_folders.quick
REWARD = chart("reward")[0]


def agent():
    return et.EnsembleSampling(et.LinearHead(0, 2), noise_std=1.0, seed=0)


def ten_rewards(watched):
    watched.observe(None, [0] * 10, [1.0] * 10)


def steps(reader, folder):
    """What TensorBoard's page has for each run, after one more look at the folder."""
    reader.AddRunsFromDirectory(str(folder)).Reload()
    return {
        (run, tag): [event.step for event in reader.Tensors(run, tag)]
        for run, tags in reader.Runs().items()
        for tag in tags["tensors"]
        if tag in (REWARD, "mine")
    }


@pytest.mark.parametrize("points_before", [None, 0, 2], ids=["writer first", "at once", "later"])
def test_the_users_charts_and_ours_both_show_while_both_are_written(tmp_path, points_before):
    watched, running = agent(), EventMultiplexer()
    writer = SummaryWriter(tmp_path, purge_step=0) if points_before is None else None
    with et.watch(watched, tmp_path):
        for _ in range(points_before or 0):
            ten_rewards(watched)
            steps(running, tmp_path)
        with writer or SummaryWriter(tmp_path, purge_step=0) as writer:
            for step in range(4):
                writer.add_scalar("mine", 1.0, step)
                writer.flush()
                ten_rewards(watched)
                live = steps(running, tmp_path)
    ours = list(range(10, watched.diagnostics()["rewards"] + 1, 10))
    expected = {(".", "mine"): [0, 1, 2, 3], ("ensemble_torch", REWARD): ours}
    assert {key: found for key, found in live.items() if found} == expected
    assert steps(EventMultiplexer(), tmp_path) == expected


def test_a_later_job_continues_the_charts_that_made_way(tmp_path):
    with et.watch(watched := agent(), tmp_path):
        ten_rewards(watched)
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("mine", 1.0, 50)
    for _ in range(2):
        with et.watch(watched, tmp_path):
            ten_rewards(watched)
    expected = {(".", "mine"): [50], ("ensemble_torch", REWARD): [10, 20, 30]}
    assert steps(EventMultiplexer(), tmp_path) == expected


def test_watching_leaves_other_files_alone(tmp_path):
    files = [tmp_path / name for name in ("agent.json", "events.out.tfevents.1700000000.host.7")]
    for file in files:
        file.write_text("the user's")
    with et.watch(watched := agent(), tmp_path):
        ten_rewards(watched)
    assert [file.read_text() for file in files] == ["the user's"] * 2
    assert shown(tmp_path / "ensemble_torch", REWARD) == [(10, 1.0)]


def test_resuming_a_run_leaves_other_files_alone(tmp_path, quick):
    run_experiment(small(steps=3, agents={"ts": {"kind": "ts"}}), tmp_path)
    names = ["chunk-notes.txt", ".notes.partial", "events.out.tfevents.1700000000.host.7"]
    files = [tmp_path / ".progress-notes" / "wanted", *(tmp_path / "es" / name for name in names)]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("the user's")
    run_experiment(small(steps=3), tmp_path, resume=True)
    assert [file.read_text() for file in files] == ["the user's"] * 4


@pytest.fixture
def finished(tmp_path, monkeypatch, quick):
    def sketch(folder, key, *others):
        if key == "regret":
            (folder / "regret.png").write_text("a figure")

    monkeypatch.setattr(plots, "panels", sketch)
    run_experiment(small(steps=3), tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize("name", ["table.tex", "regret.png"])
@pytest.mark.parametrize("is_first", [True, False], ids=["the user's own", "edited"])
def test_a_report_replaces_no_file_of_the_users(finished, tmp_path, name, is_first):
    paper = tmp_path / "paper"
    paper.mkdir() if is_first else write_report(finished, out=paper)
    (paper / name).write_text("the user's")
    before = {file: file.read_bytes() for file in paper.iterdir()}
    with pytest.raises(ValueError, match=f"{name} is not from an earlier report"):
        write_report(finished, baseline="ts", out=paper)
    assert {file: file.read_bytes() for file in paper.iterdir()} == before


@pytest.mark.parametrize("has_list", [True, False], ids=["this release's", "an older one's"])
def test_a_report_replaces_an_earlier_one_and_deletes_nothing_else(finished, has_list):
    write_report(finished)
    if not has_list:
        (finished / "report" / ".ensemble_torch-report").unlink()
    (own := finished / "report" / "coverage.png").write_text("the user's")
    table = write_report(finished, baseline="ts")
    assert (finished / "report" / "table.md").read_text("utf-8") == table
    assert own.read_text() == "the user's"


def test_a_tilde_is_the_home_folder(finished, tmp_path, monkeypatch):
    home, here = tmp_path, tmp_path / "here"
    here.mkdir()
    monkeypatch.chdir(here)
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(home))
    agent().save("~/agent")
    with et.watch(loaded := et.load("~/agent"), "~/charts"):
        ten_rewards(loaded)
    shutil.copy(run_folders.FIXTURES / "fused.py", home)
    assert et._kinds.find("environment", "~/fused.py:Fused", {}).__name__ == "Fused"
    problem = 'kind = "linear"\nfeatures = 2\nactions = 3'
    (home / "e.toml").write_text(f'steps = 3\n[environment]\n{problem}\n[agents.a]\nkind = "ts"')
    run_experiment("~/e.toml", "~/first", runs=2)
    assert main(["run", "~/e.toml", "--out=~/second", "--runs=2"]) == 0
    assert main(["report", "~/second"]) == main(["report", "~/first", "--out=~/paper"]) == 0
    assert len(load_results("~/first").runs) == 2
    pd.DataFrame({"a": [0, 1] * 5, "r": range(10)}).to_csv(home / "log.csv", index=False)
    assert evaluate("~/log.csv", "a", "r", agent="~/agent").rows == 10
    assert not list(here.iterdir())
    assert shown(home / "charts", REWARD) and (home / "paper" / "table.md").exists()


USES = {
    "save": lambda url, _: agent().save(url),
    "load": lambda url, _: et.load(url),
    "watch": lambda url, _: et.watch(agent(), url),
    "experiment": lambda url, _: run_experiment(url, "out"),
    "out": lambda url, _: run_experiment(small(), url),
    "table": lambda url, _: run_experiment(small(environment={"kind": "table", "path": url}), "o"),
    "results": lambda url, _: load_results(url),
    "report of": lambda url, _: write_report(url),
    "report to": lambda url, run: write_report(run, out=url),
    "log": lambda url, _: evaluate(url, "a", "r"),
    "lines": lambda url, _: evaluate(f"{url}.jsonl"),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_url_is_refused_by_name(finished, tmp_path, monkeypatch, use):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"memory://bucket/run\S* is a URL"):
        use("memory://bucket/run", finished)
    assert list(tmp_path.iterdir()) == [finished]


def test_the_commands_refuse_a_url(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for command in "demo --out", "run --label y", "report", "evaluate", "members":
        assert main([*command.split(), "memory://bucket/run"]) == 2
        assert "memory://bucket/run is a URL" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
