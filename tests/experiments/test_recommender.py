"""The example of a recommender."""

import runpy
from pathlib import Path

import ensemble_torch as et

EXAMPLE = Path(__file__).parents[2] / "experiments" / "examples" / "recommender.py"


def test_the_new_item_takes_over_and_the_restart_changes_nothing(tmp_path):
    serve = runpy.run_path(str(EXAMPLE))["serve"]
    shown = serve(tmp_path, 1200)
    assert et.load(tmp_path / "shop.agent").arms == 4
    assert 3 not in shown[:400]
    # It is the best item for about 60% of visitors. Blind choice would show it 50 ± 6 times.
    assert shown[-200:].count(3) > 50 + 4 * 6
    assert serve(tmp_path, 300) == serve(tmp_path, 300, restart=False)


def test_it_fits_on_a_page():
    assert len(EXAMPLE.read_text().splitlines()) < 60
