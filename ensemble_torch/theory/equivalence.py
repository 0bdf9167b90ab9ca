"""Checks a head and a solver against the paper's update."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ensemble_torch import _checks, _kinds, reference
from ensemble_torch.data import Rows
from ensemble_torch.ensemble import Ensemble
from ensemble_torch.heads import Head, LinearHead
from ensemble_torch.streams import Streams


@dataclass(frozen=True)
class Differences:
    """How far a head and solver strayed from the reference, over all members."""

    weights: float
    """The largest difference in a weight, at any step."""
    final_weights: float
    """The same after the last step, which is the one to watch for an approximate solver."""
    predictions: float
    """The largest difference in a predicted reward, at any step."""
    gradient: float
    """The largest entry of the loss's gradient at the reference's members, at any step."""
    actions: int
    """The number of steps at which the acting member chose another action."""

    def within(self, tolerance: float) -> bool:
        differences = [self.weights, self.predictions, self.gradient]
        return self.actions == 0 and all(difference <= tolerance for difference in differences)


def verify(
    head: Head | None = None,
    solver: _kinds.Spec = "newton",
    members: int = 7,
    noise_std: float = 0.7,
    steps: int = 100,
    actions: int = 12,
    seed: int = 0,
    device: torch.device | str | None = None,
) -> Differences:
    """Plays one trajectory through the head, the solver and `reference`, side by side in float64.

    Both get the same anchors, perturbations and member choices. The head must have one weight,
    (outputs, width), and be linear in it: its output should be `embed(x)` times that weight. The
    default has five features, a non-zero prior mean and a full prior covariance. `actions` is the
    number of candidates for a head without arms.
    """
    streams = Streams(_checks.whole("seed", seed, 0), _checks.device(device))
    random = streams.open("environment").numpy
    head = _awkward_head(random) if head is None else head
    noise_std = _checks.positive("noise_std", noise_std)
    model = Ensemble(head, 1, streams, members, noise_std, solver, torch.float64)
    priors = list(model.loss.priors.values())
    if len(priors) != 1 or priors[0].mean.ndim != 2 or len(priors[0].mean) != head.outputs:
        raise ValueError("only a head with one weight, (outputs, width), can be verified")

    # The reference knows only candidate actions: an arm is its context, in that arm's own block.
    blocks, root = np.eye(head.outputs), priors[0].root().cpu().numpy()
    cov = np.kron(blocks, root @ root.T)
    thetas = _array(model.loss.flatten(model.loss.anchors))
    truth = random.normal(size=thetas.shape[1])
    history, gaps, other_actions = [], [], 0
    for _ in range(_checks.whole("steps", steps)):
        shape = (1, 1 if head.arms else _checks.whole("actions", actions), head.features)
        x = torch.tensor(random.normal(size=shape), device=model.device)
        candidates = np.kron(blocks, _array(model.embed(x)))
        expected, predicted = thetas @ candidates.T, _array(model.outputs(x).flatten(2))
        member = random.integers(members)
        action = int(expected[member].argmax())
        other_actions += action != predicted[member].argmax()

        reward = candidates[action] @ truth + noise_std * random.normal()
        noise = model.draw_noise(1)
        row = x if head.arms else x[:, action : action + 1]
        arm = torch.tensor([[action if head.arms else 0]], device=model.device)
        model.learn(row, arm, x.new_tensor([[reward]]), noise.clone())
        history.append((model.embed(row), arm, x.new_tensor([[reward]]), noise))
        thetas, cov = reference.ensemble_update(
            thetas, cov, candidates[action], reward, noise_std * _array(noise)[0], noise_std
        )
        weights = _array(model.loss.flatten(model.solver.weights))
        gradient = _gradient(model, x.new_tensor(thetas[None]), history)
        gaps.append(
            [np.abs(gap).max() for gap in (weights - thetas, predicted - expected, gradient)]
        )
    weight_gap, prediction_gap, steepest = np.max(gaps, axis=0).tolist()
    return Differences(weight_gap, float(gaps[-1][0]), prediction_gap, steepest, int(other_actions))


def _awkward_head(random: np.random.Generator, features: int = 5) -> Head:
    """A head whose prior has no zeros or ones for a mistake to hide behind."""
    mixing = random.normal(size=(features, features))
    cov = mixing @ mixing.T / features + 0.5 * np.eye(features)
    return LinearHead(features, prior_mean=random.normal(size=features), prior_cov=cov)


def _gradient(model: Ensemble, thetas: torch.Tensor, history: list[Any]) -> Any:
    rows = Rows(*(torch.cat(column, 1) for column in zip(*history, strict=True)))
    gradient = model.loss.gradient(model.loss.unflatten(thetas), rows, len(history))
    return _array(model.loss.flatten(gradient))


def _array(one_run: torch.Tensor) -> Any:
    return one_run[0].cpu().numpy()
