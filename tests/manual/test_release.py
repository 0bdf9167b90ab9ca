"""Programs written for release 0.4.0 still run. The fixtures are that manual's `python` blocks."""

from pathlib import Path

import pytest
from test_docs import PAGES, ROOT, blocks

RELEASE = Path(__file__).parents[1] / "fixtures" / "release-0.4.0"


def program(lines):
    return [line for line in lines.splitlines() if line]


@pytest.mark.parametrize("page", sorted(RELEASE.glob("*.txt")), ids=lambda page: page.stem)
def test_the_released_manuals_code_runs(page, tmp_path, monkeypatch):
    code = page.read_text("utf-8")
    if any(program("\n".join(blocks(now, "python"))) == program(code) for now in PAGES):
        pytest.skip("the manual still has this very code, and runs it")
    for tutorial in blocks(ROOT / "docs" / "tutorials.md", "python"):  # Each stands alone.
        code = code.replace(tutorial.strip(), "")
    monkeypatch.chdir(tmp_path)
    exec(compile(code, page, "exec"), {"__name__": "__main__"})
