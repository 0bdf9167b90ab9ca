"""`verify` checks a researcher's own perturbation law."""

import numpy as np
import pytest

import ensemble_torch as et


def uniform(random, shape):
    return (random.uniform(*shape) - 0.5) * 12**0.5


def skewed(random, shape):
    return random.numpy.exponential(size=shape) - 1


def heavy(random, shape):
    return random.numpy.standard_t(5, size=shape) * 0.6**0.5


def centred(random, shape):
    draws = random.normal(*shape)
    return (draws - draws.mean(2, keepdim=True)) * (shape[2] / (shape[2] - 1)) ** 0.5


@pytest.mark.parametrize("law", ["gaussian", "signs", "sphere", uniform, skewed, heavy, centred])
def test_a_law_with_the_right_moments_passes(law):
    assert et.verify(perturbation=law, steps=6).within(1e-8)


FAULTS = {
    "biased": lambda random, shape: random.normal(*shape) + 0.1,
    "too narrow": lambda random, shape: 0.9 * random.normal(*shape),
    "zero": lambda random, shape: np.zeros(shape),
    "seeded anew": lambda random, shape: np.random.default_rng(0).choice([-1, 1], shape),
    "one for all rows": lambda random, shape: random.normal(shape[0], 1, shape[2]).expand(shape),
    "one for all members": lambda random, shape: random.normal(*shape[:2], 1).expand(shape),
}


@pytest.mark.parametrize("law", FAULTS.values(), ids=FAULTS)
def test_a_wrong_law_fails_although_the_update_follows_the_reference(law):
    found = et.verify(perturbation=law, steps=6)
    assert found.weights < 1e-8 and found.law > 6 and not found.within(1e-8)
