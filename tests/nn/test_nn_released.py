"""The state dicts that releases saved still load, and behave as they did."""

from pathlib import Path

import pytest
import safetensors.torch
from released_nn import IDS, MODULES, TWO_TARGETS, X, Y, behaviour, learn
from torch import nn
from torch.testing import assert_close

FIXTURES = Path(__file__).parents[1] / "fixtures" / "nn"


LATEST = 3
STORED = [(version, name) for version in (1, 2, LATEST) for name in MODULES]
STORED += [(f"{version}-more", name) for version in (2, LATEST) for name in TWO_TARGETS]
# Before version 3, these losses were not on the scale of one network's mean squared error.
SCALES = {"given-noise": 0.3**2, "two-targets": 1 / 2, "two-targets-given-prior": 1 / 2}


def stored(version, name):
    return safetensors.torch.load_file(FIXTURES / f"version-{version}" / f"{name}.safetensors")


@pytest.mark.parametrize(("version", "name"), STORED)
@pytest.mark.parametrize("assign", [False, True])
def test_a_stored_module_goes_on_as_it_would_have(version, name, assign):
    module, expected = (MODULES | TWO_TARGETS)[name](2), stored(version, f"{name}-behaviour")
    module.load_state_dict(stored(version, name), assign=assign)
    found = behaviour(module)
    if not str(version).startswith(str(LATEST)) and name in (*SCALES, "default"):
        expected["loss"] *= 0.5**2 if (version, name) == (1, "default") else SCALES.get(name, 1)
        # It learns by today's rules, but in the units that it had, and so from where it was.
        later, then = found.pop("later outputs"), expected.pop("later outputs")
        assert 0 < (later - found["outputs"]).norm() < 1.5 * (then - found["outputs"]).norm()
    assert_close(found, expected)


@pytest.mark.parametrize("name", MODULES)
def test_a_new_state_dict_has_the_keys_and_the_shapes_of_the_latest_version(name):
    """If this fails, the format has changed, and needs a migration and new fixtures."""
    now, then = (
        {key: (tensor.shape, tensor.dtype) for key, tensor in state.items()}
        for state in (MODULES[name](0).state_dict(), stored(LATEST, name))
    )
    assert now == then


def test_version_1_loads_as_a_part_of_a_trained_model_and_is_left_as_it_was():
    model, state = nn.ModuleDict({"part": MODULES["default"](2)}), stored(1, "default")
    learn(model.part)
    model.load_state_dict(given := {f"part.{key}": tensor for key, tensor in state.items()})
    expected = stored(1, "default-behaviour")
    assert_close(model.part.eval().loss(model.part(X), Y, IDS, 8), 0.5**2 * expected["loss"])
    assert_close(list(given.values()), list(stored(1, "default").values()))
