"""Ctrl-C at any moment of an update leaves an agent that can act, learn and save."""

import copy
import io
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import ensemble_torch as et
from ensemble_torch.model.solvers.base import Solver
from ensemble_torch.model.solvers.exact import ExactSolver
from ensemble_torch.nn import global_random
from ensemble_torch.online import guards

RANDOM = np.random.default_rng(0)
X, ARMS = RANDOM.normal(size=(200, 2)), np.arange(200) % 2
X[50:] *= 4  # So half a refit at 64 rows would leave members that do not suit their scales.
REWARDS = X[:, 0] * (1 - 2 * ARMS) + 0.1 * RANDOM.normal(size=200)


def network():
    return nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.1), nn.Linear(4, 2))


AGENTS = {
    "linear": (et.LinearHead(2, 2), {}),
    "given": (et.LinearHead(2, 2), {"noise_std": 0.1, "forgetting": 0.01}),
    "mlp": (et.MLPHead(2, 2, (4,)), {}),
    "adam": (et.MLPHead(2, 2, (4,)), {"solver": "adam"}),
    "module": (et.ModuleHead(network, 2, 2), {}),
}


def teach(agent, start, stop):
    agent.observe(X[start:stop], ARMS[start:stop], REWARDS[start:stop])


def interrupt(agent, stop=None, places=("ensemble_torch", "contextlib")):
    """Interrupts the row at which a refit is due, and returns the error or the count of moments.

    The moments are those at which Python looks for a signal: as a call begins, or returns from C.
    """
    moments = 0

    def profile(frame, event, _):
        nonlocal moments
        is_ours = frame.f_globals["__name__"].startswith(places)
        if event in ("call", "c_return") and is_ours and frame.f_code.co_name != "<genexpr>":
            moments += 1
            if moments == stop:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        teach(agent, 63, 64)
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
        torch.set_grad_enabled(True)  # Its own context managers can be interrupted too.
    return moments


def largest_error(name, tries):
    """Returns how far an interrupted agent's mean lies from those of one before and one after."""
    head, settings = AGENTS[name]
    teach(before := et.EnsembleSampling(head, 4, seed=0, **settings), 0, 63)
    moments, errors = interrupt(after := copy.deepcopy(before)), []
    ends = torch.stack([agent.predict(X[:9]).mean(1) for agent in (before, after)])
    for stop in np.linspace(1, moments, tries).astype(int):
        error = interrupt(agent := copy.deepcopy(before), stop)
        assert not (agent._lock.is_mine() or agent._learner_lock.is_mine()), error
        agent.save(file := io.BytesIO())
        own = {"head": head} if name == "module" else {}
        for each in agent, et.load(io.BytesIO(file.getvalue()), **own):
            found = each.predict(X[:9]).mean(1)
            errors.append((found - found.clamp(ends.amin(0), ends.amax(0))).abs().max())
            each.update(each.act(X[0]), 0.0)
        teach(agent, 64, 81)
        assert agent.predict(X[:9]).isfinite().all()
    return max(errors)


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize("has_threads", [False, True])
def test_the_agent_goes_on_with_the_old_members_or_the_new(name, has_threads):
    with ThreadPoolExecutor(1) as pool:
        if has_threads:
            pool.submit(int)
        assert largest_error(name, 12) < 0.1


def test_that_check_rejects_a_refit_in_place(monkeypatch):
    monkeypatch.setattr(ExactSolver, "successor", Solver.successor)
    assert largest_error("linear", 12) > 0.1


def test_a_kept_traceback_does_not_hold_the_global_generators(monkeypatch):
    def is_always_free():
        teach(before := et.EnsembleSampling(AGENTS["module"][0], 2, seed=0), 0, 63)
        stops = range(1, 1 + interrupt(copy.deepcopy(before), places="contextlib"))
        errors = (interrupt(copy.deepcopy(before), stop, "contextlib") for stop in stops)
        return not any(global_random._LOCK.is_mine() for _ in errors)

    assert is_always_free()
    monkeypatch.setattr(guards, "_end_contexts", lambda error: None)
    assert not is_always_free()
