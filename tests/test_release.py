"""Programs written for release 0.1.0 still run. The fixtures are that manual's `python` blocks."""

from pathlib import Path

import pytest

RELEASE = Path(__file__).parent / "fixtures" / "release-0.1.0"


@pytest.mark.parametrize("page", sorted(RELEASE.glob("*.txt")), ids=lambda page: page.stem)
def test_the_released_manuals_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(page.read_text("utf-8"), page, "exec"), {"__name__": "__main__"})
