"""Bootstrapped ensembles."""

import torch
from torch import Tensor

from ensemble_torch.agents.rival import Rival
from ensemble_torch.agents.sampling import ES
from ensemble_torch.data import Rows
from ensemble_torch.ensemble import Ensemble
from ensemble_torch.model.likelihoods import Likelihood


class _Counted(Likelihood):
    """`inner` with no perturbations. `rows.noise` is how often each member counts each row."""

    def __init__(self, inner: Likelihood) -> None:
        self.inner = inner

    def record(self, x: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
        return self.inner.record(x, arm, reward)

    def loss(self, output: Tensor, rows: Rows) -> Tensor:
        return rows.noise.mT * self.inner.loss(output, _unperturbed(rows))

    def slope(self, output: Tensor, rows: Rows) -> Tensor:
        return rows.noise.mT * self.inner.slope(output, _unperturbed(rows))

    def to_reward(self, output: Tensor) -> Tensor:
        return self.inner.to_reward(output)


def _unperturbed(rows: Rows) -> Rows:
    return rows._replace(noise=torch.zeros_like(rows.noise))


class _Resampled(Ensemble):
    def make_likelihood(self, name: str, noise_std: float | None) -> Likelihood:
        return _Counted(super().make_likelihood(name, noise_std))

    def draw_noise(self, rows: int) -> Tensor:
        return 2 * self.noise_stream.integers(2, self.runs, rows, self.members).to(self.dtype)


class Bootstrap(Rival, ES):
    """Plays a random member. Each counts each row twice or not at all (Owen and Eckles, 2012).

    Members keep their random anchors, so this is ensemble sampling with resampled rows in place
    of perturbed rewards. Their spread follows the rewards' real noise, and not `noise_std`.
    """

    model_class = _Resampled
