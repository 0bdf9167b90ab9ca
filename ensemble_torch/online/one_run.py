"""An ensemble of one run, seen through NumPy arrays."""

import math

import numpy as np
import torch
from torch import Tensor

from ensemble_torch.ensemble import Ensemble
from ensemble_torch.heads import LinearHead
from ensemble_torch.model.likelihoods import KnownNoise
from ensemble_torch.online.voting import Array
from ensemble_torch.solvers import ClosedForm


class OneRun:
    """Holds no state of its own. Its inputs are checked float64 arrays that nobody will change."""

    def __init__(self, model: Ensemble) -> None:
        self.model = model

    def scores(self, rows: Array) -> Array:
        """(batch, members, actions) in the head's own units, for (batch, rows, features)."""
        outputs = self.model.outputs(self._tensor(rows.reshape(1, -1, rows.shape[2])))
        return outputs.numpy(force=True).reshape(self.model.members, len(rows), -1).swapaxes(0, 1)

    def to_reward(self, scores: Array) -> Array:
        return self.model.to_reward(self._tensor(scores[None])).numpy(force=True)[0]

    def noise_std(self) -> float:
        """The perturbations' unit, in reward units."""
        likelihood = self.model.likelihood
        if isinstance(likelihood, KnownNoise):
            return float(likelihood.noise_in_reward_units())
        return 1.0

    def learn(self, x: Array, arm: int, reward: float, noise: Array) -> None:
        """One round, for a (features,) row with (members,) unit noise."""
        self.model.learn(*self._row(x, arm, reward, noise))

    def fit(self, x: Array, arms: Array, rewards: Array, noise: Array) -> None:
        """Takes in many rows, along the first axes, and trains to convergence."""
        self.model.add(*(self._tensor(part[None]) for part in (x, arms, rewards, noise)))
        self.model.solver.converge()

    def _row(self, x: Array, arm: int, reward: float, noise: Array) -> tuple[Tensor, ...]:
        parts = x[None, None], np.array([[arm]]), np.array([[reward]]), noise[None, None]
        return tuple(map(self._tensor, parts))

    def _tensor(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.model.device.type == "cpu" else tensor.to(self.model.device)


class OneLinearRun(OneRun):
    """The paper's model on the CPU, worked in NumPy on the solver's own memory.

    Its sums take a few microseconds, so torch's cost for each call would be most of a step.
    """

    @staticmethod
    def suits(model: Ensemble) -> bool:
        parts = type(model.head), type(model.likelihood), type(model.solver)
        plain = model.loss.retention == 1 and model.dtype == torch.float64
        return (
            parts == (LinearHead, KnownNoise, ClosedForm) and plain and model.device.type == "cpu"
        )

    def scores(self, rows: Array) -> Array:
        state, a = self._state(), self._embed(rows)
        thetas = state[..., state.shape[1] :]
        if len(state) == 1:
            return thetas[0].T @ a.mT
        return (a[:, 0] @ thetas).transpose(1, 2, 0)

    def to_reward(self, scores: Array) -> Array:
        return scores

    def learn(self, x: Array, arm: int, reward: float, noise: Array) -> None:
        """`Potter.update`, for one run."""
        block, a, std = self._state()[arm], self._embed(x), self.noise_std()
        change = a @ block
        phi, error = change[: len(a)], change[len(a) :]
        variance = float(phi @ phi) + std**2
        gain = block[:, : len(a)] @ phi / variance
        error -= reward + std * noise
        phi /= 1 + std / math.sqrt(variance)
        block -= gain[:, None] * change
        self.model.count += 1
        self.model.recent.append(self._row(a, arm, reward, noise))

    def _state(self) -> Array:
        """(outputs, width, width + members): [S | θ] for each arm."""
        return self.model.solver.recursion.state.numpy()[0]  # type: ignore[attr-defined]

    def _embed(self, x: Array) -> Array:
        if not self.model.head.bias:  # type: ignore[attr-defined]
            return x
        return np.concatenate([x, np.ones((*x.shape[:-1], 1))], -1)


def view(model: Ensemble) -> OneRun:
    return OneLinearRun(model) if OneLinearRun.suits(model) else OneRun(model)
