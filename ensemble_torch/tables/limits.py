"""The largest table or log that is accepted."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ensemble_torch.tables.encoding import TableEncoding

MAX_ROWS = 1_000_000
MAX_FEATURES = 10_000
MAX_CLASSES = 1_000
MAX_CELLS = 200_000_000
"""Rows times features: 1.6 GB in float64."""


def check(what: str, count: int, limit: int, advice: str) -> None:
    if count > limit:
        raise ValueError(f"too many {what}: the limit is {limit:,}; {advice}")


def encode(encoding: TableEncoding, frame: pd.DataFrame) -> NDArray[np.float64]:
    """(rows, features), unless that is too large to hold. Unseen categories give no warning."""
    advice = f"this table has {len(frame):,} rows of {encoding.features:,} features once encoded"
    check("features", encoding.features, MAX_FEATURES, advice)
    check("values (rows × features)", len(frame) * encoding.features, MAX_CELLS, advice)
    return encoding.encode(frame, warn=False)
