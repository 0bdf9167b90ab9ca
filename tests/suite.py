"""The modules of experiments/suite, which import each other by their bare names."""

import importlib
import sys
from pathlib import Path
from unittest import mock

with mock.patch.object(
    sys, "path", [str(Path(__file__).parents[1] / "experiments/suite"), *sys.path]
):
    ablations, agents, cells, problems, run, traps, vowpal = map(
        importlib.import_module,
        ["ablations", "agents", "cells", "problems", "run", "traps", "vowpal"],
    )
