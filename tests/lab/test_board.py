"""What TensorBoard shows of an experiment, and what becomes of users' names."""

import re
from pathlib import PureWindowsPath

import numpy as np
import pytest
import run_folders
from run_folders import column, hparams, rows, shown, small, written
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams import metadata

from ensemble_torch.lab import run_experiment
from ensemble_torch.lab.experiments import plan
from ensemble_torch.lab.experiments.folder import safe_name
from ensemble_torch.lab.tensorboard.charts import chart

quick = run_folders.quick


def tag(name):
    return chart(name, "linear")[0]


@pytest.fixture(params=[1000, 2], ids=["one chunk", "three chunks"])
def out(request, tmp_path, monkeypatch, quick):
    monkeypatch.setitem(plan.CHUNK_RUNS, "cpu", request.param)
    run_experiment(small(), tmp_path)
    return tmp_path


def test_charts_agree_with_the_curves_file(out):
    names = ["regret", "step_regret", "reward", "optimal"]
    for name in [*names, "disagreement", "data_loss", "anchor_loss"]:
        points, expected = shown(out / "es", tag(name)), column(out, "es", name)
        assert [step for step, _ in points] == list(expected)
        assert dict(points) == pytest.approx(expected, rel=1e-6)
    assert all(speed > 0 for _, speed in shown(out / "es", tag("speed")))
    numbered = [text for text in written(out / "es") if text[0].isdigit()]
    assert min(numbered, key=lambda text: text.lstrip("0")) == tag("regret"), "the first chart"


def test_histograms_count_every_action_once(out):
    histograms = [value.histo for _, value in written(out / "ts")[tag("actions")]]
    assert sum(sum(histogram.bucket) for histogram in histograms) == 40 * 5
    assert {len(histogram.bucket) for histogram in histograms} == {12}


def test_band_charts_find_their_tags(out):
    ((_, value),) = written(out / "es")["custom_scalars__config__"]
    (category,) = layout_pb2.Layout.FromString(value.tensor.string_val[0]).category
    for name, card in zip(["regret", "step_regret"], category.chart, strict=True):
        (series,) = card.margin.series
        tags = [series.lower, series.value, series.upper]
        assert all(re.fullmatch(text, text) for text in tags), "each is also used as a pattern"
        lower, mean, upper = (np.array(shown(out / "es", text))[:, 1] for text in tags)
        margin = 1.96 * np.array(list(column(out, "es", f"{name}_se").values()))
        np.testing.assert_allclose([mean - lower, upper - mean], [margin, margin], atol=1e-4)


def test_hparams_hold_the_settings_and_the_defaults(out):
    expected = {"agent.members": 4, "environment.noise_std": 0.5, "environment.prior_cov": 1}
    assert expected.items() <= hparams(out / "es").items()


NAMES = ["../up", "..", "a/b", "a%2Fb", "summary.json", "=1+1", "$\\x$", "_x", "<b>*é*</b>", 'a,"b']


def test_names_stay_text(tmp_path):
    out = tmp_path / "out"
    summary = run_experiment(small(steps=3, agents={n: {"kind": "uniform"} for n in NAMES}), out)
    assert list(summary["agents"]) == NAMES
    assert list(tmp_path.iterdir()) == [out]
    folders = {path.parent for path in out.glob("*/events.*")}
    assert sorted(hparams(folder)["agent.name"] for folder in folders) == sorted(NAMES)
    in_csv = {row["agent"] for row in rows(out / "curves.csv")}
    assert in_csv == {*NAMES, "'=1+1"} - {"=1+1"}
    assert (out / "regret.png").read_bytes().startswith(b"\x89PNG")
    for folder in folders:
        ((_, text),) = written(folder)["settings/text_summary"]
        html = markdown_to_safe_html(text.tensor.string_val[0])
        assert set(re.findall(r"<(\w+)", html)) == {"pre", "code"}


def test_hparams_keeps_two_experiments_apart_and_has_their_standard_errors(tmp_path, quick):
    summary = run_experiment(small(), tmp_path)["agents"]["es"]
    _, value = written(tmp_path / "es")[metadata.SESSION_START_INFO_TAG][0]
    info = metadata.parse_session_start_info_plugin_data(value.metadata.plugin_data.content)
    assert info.group_name == "", "TensorBoard then names the row after the run's whole path"
    for name in ("regret", "regret_se"):
        assert shown(tmp_path / "es", tag(f"final_{name}")) == [(40, pytest.approx(summary[name]))]


def test_every_chart_has_a_description(tmp_path, quick):
    run_experiment(small(steps=3, calibration=True, mismatch=True, bounds=True), tmp_path)
    charts = {t: points[0][1] for t, points in written(tmp_path / "es").items() if t[0].isdigit()}
    assert tag("coverage") in charts and tag("spread_to_error") in charts
    assert all(value.metadata.summary_description for value in charts.values())


@pytest.mark.parametrize("name", ["CON", "nul", "aux.1", "COM1", "lpt9 "])
def test_a_name_that_windows_reserves_gets_another_folder(name):
    assert not PureWindowsPath(safe_name(name)).is_reserved()
    assert safe_name("control") == "control"
