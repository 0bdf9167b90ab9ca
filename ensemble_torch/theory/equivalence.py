"""Checks a head and a solver against the paper's update."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ensemble_torch import _checks, _kinds, _modes, reference
from ensemble_torch._arrays import Array
from ensemble_torch.data import Rows
from ensemble_torch.heads import BackboneHead, Head, LinearHead, Weights
from ensemble_torch.model.building import InUserUnits
from ensemble_torch.model.draws import Law
from ensemble_torch.model.loss import for_each_member
from ensemble_torch.online.ensemble_sampling import EnsembleSampling
from ensemble_torch.streams import Streams
from ensemble_torch.theory import laws
from ensemble_torch.theory.linear_forms import linear_form

_BATCH = 12
_STANDARD_ERRORS = 6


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
    """The number of steps at which the reference gave the agent's action another probability."""
    law: float = 0.0
    """The largest error in a given perturbation law's means and covariances, in standard errors."""

    def within(self, tolerance: float) -> bool:
        """Whether no difference exceeds the tolerance, and the actions and the law are right."""
        differences = [self.weights, self.predictions, self.gradient]
        is_close = all(difference <= tolerance for difference in differences)
        return is_close and self.actions == 0 and self.law < _STANDARD_ERRORS


@_modes.on_the_cpu()
def verify(
    head: Head | None = None,
    solver: _kinds.Spec = "newton",
    members: int = 7,
    noise_std: float = 0.7,
    steps: int = 100,
    actions: int = 12,
    seed: int = 0,
    device: torch.device | str | None = None,
    *,
    networks: int | None = None,
    perturbation: Law | str | None = None,
) -> Differences:
    """Plays an `EnsembleSampling` agent and `reference` side by side, in float64.

    Both get the same anchors and perturbations, and one step is a batch. The head must be linear in
    the weights that it trains, and may add a fixed function for each member. With the "last-layer"
    solver it may be a network: every member's last layer is then checked on the hidden layer that
    its own one of the `networks` has at the moment.
    The default head has five features, a non-zero prior mean and a full prior covariance.
    `actions` is the number of candidates for a head without arms. A `perturbation` law draws for
    both sides, and must also have the moments that give the members the posterior's covariance.
    """
    random = Streams(_checks.whole("seed", seed, 0)).open("environment").numpy
    head = _awkward_head(random) if head is None else head
    if isinstance(head, BackboneHead):  # A frozen one would otherwise keep its own precision.
        head = copy.deepcopy(head)
        head.module.module.double()
    noise_std = _checks.positive("noise_std", noise_std)
    settings = head, members, InUserUnits(noise_std), solver, seed, torch.float64, device
    agent = EnsembleSampling(*settings, networks=networks, perturbation=perturbation or "gaussian")
    twin, gaps, other_actions = _Twin(agent, noise_std, seed), [], 0
    truth = random.normal(size=twin.thetas.shape[1])
    shape = (head.features,) if head.arms else (_checks.whole("actions", actions), head.features)
    for step in range(_checks.whole("steps", steps)):
        x = random.normal(size=(_BATCH if step == steps // 2 else 1, *shape))
        candidates, expected = twin.actions(x)
        prediction_gap = np.abs(agent.predict(x).cpu().numpy() - expected).max()
        decision = agent.act(x if len(x) > 1 else x[0])
        action = np.atleast_1d(decision.action)
        other_actions += not np.allclose(decision.probability, _vote_share(expected, action))

        played = candidates[np.arange(len(x)), action]
        reward = played @ truth + noise_std * random.normal(size=len(x))
        agent.update(decision, reward)
        twin.update(decision.x.reshape(len(x), -1), action * bool(head.arms), reward)
        gaps.append([twin.weight_gap(), prediction_gap, twin.steepest_gradient()])
        if not np.isfinite(gaps[-1][0]):  # The solver has diverged, so the agent cannot go on.
            break
    weight_gap, prediction_gap, steepest = np.max(gaps, axis=0).tolist()
    law = 0.0 if perturbation is None else laws.largest_error(twin.model.loss.randomness)
    return Differences(weight_gap, float(gaps[-1][0]), prediction_gap, steepest, other_actions, law)


class _Twin:
    """The reference's members, on the agent's rows and its present features."""

    def __init__(self, agent: EnsembleSampling, noise_std: float, seed: int) -> None:
        self.agent, self.model, self.noise_std = agent, agent._model, noise_std
        self.form = linear_form(self.model, Streams(seed, self.model.device).open("linearity"))
        self.thetas = self.form.thetas(self.model.loss.anchors).copy()
        self.anchors, networks = self.thetas.copy(), self.form.networks
        self.covs = [self.form.cov] * networks
        self.history: list[tuple[Any, ...]] = []
        self.learned = np.empty((networks, 0, len(self.form.cov)))

    def actions(self, x: Array) -> tuple[Array, Array]:
        """One network's (batch, actions, size) vectors, and (batch, members, actions) values."""
        features, offsets = self._design(x.reshape(-1, x.shape[-1]))
        own = features[np.arange(len(self.thetas)) % len(features)]
        values = np.einsum("mros,ms->mro", own, self.thetas) + offsets
        vectors = features[0].reshape(len(x), -1, features.shape[3])
        return vectors, values.reshape(len(values), len(x), -1).swapaxes(0, 1)

    def update(self, x: Array, arm: Array, reward: Array) -> None:
        """Starts again from the anchors if the features of the earlier rows have changed."""
        self.history += zip(x, arm, reward, self.agent.perturbations.cpu().numpy(), strict=True)
        done, networks = self.learned.shape[1], self.form.networks
        if self.form.moves and not np.allclose(
            self._played(self.history)[0][:, :done], self.learned, rtol=0, atol=1e-13
        ):
            self.thetas, self.covs, done = self.anchors.copy(), [self.form.cov] * networks, 0
        played, reward, noise = self._played(self.history[done:])
        for network in range(networks):
            own = slice(network, None, networks)
            for row in zip(played[network], reward, noise[:, own], strict=True):
                self.thetas[own], self.covs[network] = reference.ensemble_update(
                    self.thetas[own], self.covs[network], *row, self.noise_std
                )
        self.learned = np.concatenate([self.learned[:, :done], played], 1)

    def weight_gap(self) -> float:
        return np.abs(self.form.thetas(self._weights()) - self.thetas).max()

    def steepest_gradient(self) -> float:
        """Of the agent's own loss, by autograd, with the reference's members put in."""
        x, arm, reward, noise = map(self._tensor, zip(*self.history, strict=True))
        loss = self.model.loss
        weights = self.form.with_thetas(self._weights(), self._tensor(self.thetas))
        weights = {name: for_each_member(w, loss.members) for name, w in weights.items()}
        rows = Rows(self.model.acting.embed(x), arm, reward, noise / self.noise_std)
        return np.abs(self.form.thetas(loss.gradient(weights, rows, len(self.history)))).max()

    def _played(self, history: list[tuple[Any, ...]]) -> tuple[Array, Array, Array]:
        """Vectors (networks, rows, size), rewards (rows,) and perturbations (rows, members)."""
        x, arm, reward, noise = map(np.array, zip(*history, strict=True))
        (features, offsets), rows = self._design(x), np.arange(len(x))
        # θ has to fit only what its member's offset leaves of the perturbed reward.
        return features[:, rows, arm], reward, noise - offsets[:, rows, arm].T

    def _weights(self) -> Weights:
        return self.model.solver.weights | self.model.loss.unflatten(self.agent.weights[None])

    def _design(self, x: Array) -> tuple[Array, Array]:
        return self.form.design(self.model.acting.embed(self._tensor(x)), self._weights())

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(np.array(values)[None], device=self.model.device)


def _vote_share(expected: Array, action: Array) -> Array:
    """(batch,): these actions' shares of the votes of (batch, members, actions) rewards."""
    votes = expected == expected.max(2, keepdims=True)
    return (votes / votes.sum(2, keepdims=True)).mean(1)[np.arange(len(action)), action]


def _awkward_head(random: np.random.Generator, features: int = 5) -> Head:
    """A head whose prior has no zeros or ones for a mistake to hide behind."""
    mixing = random.normal(size=(features, features))
    cov = mixing @ mixing.T / features + 0.5 * np.eye(features)
    return LinearHead(features, prior_mean=random.normal(size=features), prior_cov=cov)
