"""Variants that `--agents` can name. Each gets a score, but no column.

For example, "no-clipping": Entry([DEFAULT], patch=lambda: mock.patch(...)).
"""

from agents import Entry

ABLATIONS: dict[str, Entry] = {}
