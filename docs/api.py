"""Writes the pages of signatures and docstrings: python docs/api.py FOLDER"""

import sys
from pathlib import Path

import pdoc

import ensemble_torch as et

for module in (et, et.lab):  # pdoc does not see a name that is imported on its first use.
    vars(module).update({name: getattr(module, name) for name in module.__all__})
for name in "anchors", "prior_std", "perturbation_scale", "steps":  # Its bases have no pages.
    setattr(et.nn.Ensemble, name, getattr(et.nn.Ensemble, name))
pdoc.render.configure(docformat="google", show_source=False)
pdoc.pdoc("ensemble_torch", output_directory=Path(sys.argv[1]))
