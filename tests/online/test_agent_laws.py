"""Laws that hold for every head and likelihood, for arms and candidates, and however rows come.

There are two segments and three actions. Under the Gaussian likelihood, the rare segment has five
times the noise of the common one. Errors are in units of each cell's own standard error.
"""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
import torch
from peek import plant

import ensemble_torch as et
from ensemble_torch.heads import linear
from ensemble_torch.model import batches
from ensemble_torch.model.tuning import scales
from ensemble_torch.model.tuning.sandwich import Sandwich

MEMBERS, ROWS, DAYS = 100, 2400, 6
MEANS = {
    "gaussian": np.array([[0.0, 1.0, 2.0], [6.0, 0.0, 3.0]]),
    "bernoulli": np.array([[0.03, 0.1, 0.2], [0.5, 0.1, 0.3]]),
    "poisson": np.array([[0.3, 1.0, 2.0], [6.0, 0.5, 3.0]]),
}


class Case(NamedTuple):
    head: str
    likelihood: str
    form: str
    entry: str

    def __str__(self):
        return "-".join(self)


# Every head, likelihood and form meet, and each pair of them meets at least two entry points.
ENTRIES = itertools.cycle(["fit", "observe", "update", "fit", "update", "observe", "observe"])
KINDS = itertools.product(["linear", "mlp"], MEANS, ["arms", "candidates"])
CASES = [Case(*kind, next(ENTRIES)) for kind in KINDS]
pytestmark = pytest.mark.filterwarnings("error::ensemble_torch.EnsembleWarning")


def noise(likelihood):
    means = MEANS[likelihood]
    variances = {"bernoulli": means * (1 - means), "poisson": means}
    return np.sqrt(variances.get(likelihood, np.array([[1.0], [25.0]]) + 0 * means))


def log(likelihood, seed=0):
    """(rows, 3): each row's segment, action and reward. Rewards are whole, so that rows repeat."""
    rng = np.random.default_rng(seed)
    cell = (rng.random(ROWS) < 0.15) * 1, rng.integers(3, size=ROWS)
    mean, std = MEANS[likelihood][cell], noise(likelihood)[cell]
    draws = {"bernoulli": rng.random(ROWS) < mean, "poisson": rng.poisson(mean)}
    return np.c_[*cell, draws.get(likelihood, mean + std * rng.choice([-1, 1], ROWS))].astype(float)


def standard_errors(likelihood):
    return noise(likelihood) / np.sqrt(ROWS / 3 * np.array([[0.85], [0.15]]))


def teach(agent, case, rows, is_counted):
    rows, weight = np.unique(rows, axis=0, return_counts=True) if is_counted else (rows, None)
    segment, action, reward = rows[:, :1], rows[:, 1].astype(int), rows[:, 2]
    x = segment if case.form == "arms" else np.c_[np.eye(3)[action], segment]
    if case.entry == "update":
        decision = et.Decision(torch.from_numpy(action), torch.ones(len(x)), x)
        agent.update(decision, reward, weight=weight)
    elif case.form == "arms":
        getattr(agent, case.entry)(x, action, reward, weight=weight)
    else:
        getattr(agent, case.entry)(x[:, :3], None, reward, context=segment, weight=weight)


def learn(case, rows, is_counted=False, segments=((0.0,), (1.0,))):
    """Returns the (segments, members, actions) predictions."""
    shape = {"features": 1, "arms": 3} if case.form == "arms" else {"features": 3, "context": 1}
    head = et.LinearHead(**shape) if case.head == "linear" else et.MLPHead(hidden=(8,), **shape)
    agent = et.EnsembleSampling(head, MEMBERS, seed=0, likelihood=case.likelihood)
    for day in np.split(rows, 1 if case.entry == "fit" else DAYS):
        teach(agent, case, day, is_counted)
    if case.form == "arms":
        return agent.predict(segments).numpy()
    return agent.predict(np.eye(3), context=segments).numpy()


def are_alike(case, found, expected, tolerance=0.5):
    """Whether two ensembles have the same spreads, and means within a share of a standard error.

    Two fits to one log differ by far less than its error, since only their priors can part them.
    """
    means = abs(found.mean(1) - expected.mean(1)) / standard_errors(case.likelihood)
    spreads = abs(np.log(found.std(1) / expected.std(1))) * MEMBERS**0.5
    return means.max() < tolerance and spreads.max() < 4


def weights_equal_repeats(case, rows, usual):
    return are_alike(case, learn(case, rows, is_counted=True), usual)


def units_do_not_matter(case, rows, usual):
    size, origin = (1e-4, 50) if case.likelihood == "gaussian" else (1, 0)
    found = learn(case, rows * [3000, 1, size] + [-7, 0, origin], segments=[[-7.0], [2993.0]])
    return are_alike(case, (found - origin) / size, usual, tolerance=0.1)


def the_order_does_not_matter(case, rows, usual):
    """`fit` gets the whole log sorted by segment and action, and the others each day's rows."""
    days = np.split(rows, 1 if case.entry == "fit" else DAYS)
    found = learn(case, np.concatenate([day[np.lexsort(day.T[1::-1])] for day in days]))
    return (found == usual).all() if case.entry == "fit" else are_alike(case, found, usual)


def arms_equal_one_hot_candidates(case, rows, usual):
    return case.form == "candidates" or are_alike(
        case, learn(case._replace(form="candidates"), rows), usual
    )


def every_segment_is_covered(case, rows, usual):
    """An interval covers if the mean is within its error, and the spread is no less than that."""
    errors = standard_errors(case.likelihood)
    is_near = abs(usual.mean(1) - MEANS[case.likelihood]) < 4 * errors
    return is_near.all() and (np.log(usual.std(1) / errors) > -4 / (2 * MEMBERS) ** 0.5).all()


LAWS = (
    weights_equal_repeats,
    units_do_not_matter,
    the_order_does_not_matter,
    arms_equal_one_hot_candidates,
    every_segment_is_covered,
)


def broken(case, laws=LAWS):
    usual = learn(case, rows := log(case.likelihood))
    return [law.__name__ for law in laws if not law(case, rows, usual)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_laws_hold(case):
    assert not broken(case)


@pytest.mark.parametrize(
    ("law", "fault"),
    [
        (weights_equal_repeats, (batches, "split", "columns[-1] / parts", "columns[-1]")),
        (units_do_not_matter, (scales, "find_scales", "1 / spread", "1 / (1e-3 + spread) ** 2")),
        (
            the_order_does_not_matter,
            (batches, "shuffled", "key.argsort(1)", "(0 * key).argsort(1)"),
        ),
        (
            arms_equal_one_hot_candidates,
            (linear, "with_products", "[x, products", "[x, 0 * products"),
        ),
        (every_segment_is_covered, (Sandwich, "widened", "- chance", "* 0")),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_law_rejects_a_planted_fault(law, fault, monkeypatch):
    plant(monkeypatch, *fault)
    assert broken(Case("linear", "gaussian", "arms", "fit"), [law])
