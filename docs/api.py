"""Writes the pages of signatures and docstrings: python docs/api.py FOLDER"""

import sys
from pathlib import Path

import pdoc

import ensemble_torch as et

for module in (et, et.lab):  # pdoc does not see a name that is imported on its first use.
    vars(module).update({name: getattr(module, name) for name in module.__all__})
et.nn.Ensemble.member = et.nn.Ensemble.member  # It inherits this from a class that has no page.
pdoc.render.configure(docformat="google", show_source=False)
pdoc.pdoc("ensemble_torch", output_directory=Path(sys.argv[1]))
