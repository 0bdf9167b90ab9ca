"""An ensemble for each of many runs: the model behind simulated agents and the user's own."""

import copy
from collections import deque
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch.data import Rows, join
from ensemble_torch.heads import Head, MLPHead, Weights
from ensemble_torch.model.likelihoods import Bernoulli, KnownNoise, LearnedScale, Likelihood
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.standardizer import Standardizer
from ensemble_torch.solvers.kinds import build_solver
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Streams

_DTYPES = {"float32": torch.float32, "float64": torch.float64}
_CALIBRATION = 1024  # Rows after which the columns' scales are final.


class Ensemble(Stateful):
    """`members` anchored models for each of `runs` runs, and all that they have learned.

    The settings are those of `EnsembleSampling`. Inputs and rewards are float64, in user units.
    """

    def __init__(
        self,
        head: Head,
        runs: int,
        streams: Streams,
        members: int = 10,
        noise_std: float | None = None,
        solver: _kinds.Spec = None,
        dtype: Any = None,
        likelihood: str = "gaussian",
        forgetting: float = 0.0,
        anchors: Tensor | None = None,
    ) -> None:
        if not isinstance(head, Head):
            raise ValueError(f"head must be a Head, such as MLPHead(features, arms), not {head!r}")
        if _checks.number("forgetting", forgetting, 0, 1) == 1:
            raise ValueError("forgetting must be below 1: it is the share that each step forgets")
        self.runs, self.members = runs, _checks.whole("members", members)
        exact = head.linear and likelihood == "gaussian" and not isinstance(head, MLPHead)
        unstarted = build_solver(solver, "closed-form" if exact else "adam")
        name = str(dtype or unstarted.dtype).removeprefix("torch.")
        self.dtype, self.device = _DTYPES[_checks.choice("dtype", name, _DTYPES)], streams.device
        self.head = copy.deepcopy(head)
        self.likelihood = self.make_likelihood(likelihood, noise_std)
        user_units = noise_std is not None
        self.head.setup(runs, self.members, streams.open("head"), self.dtype, user_units)
        self.anchor_stream = streams.open("anchors")
        self.noise_stream = streams.open("perturbations")
        self.loss = Loss(
            self.head, self.likelihood, self._draw_anchors(), self.members, 1 - forgetting
        )
        if anchors is not None:
            self._supply_anchors(anchors)
        self.solver = unstarted
        self.solver.start(self.loss, streams.open("replay"))
        self.standardizer = None
        if head.standardize and not user_units:
            # An outlier would throw a network's training; clipping it would bend a linear model.
            self.standardizer = Standardizer(1e6 if head.linear else 5.0)
        self.count = 0
        self.early: list[tuple[Tensor, ...]] = []
        self.recent: deque[tuple[Tensor, ...]] = deque(maxlen=8)

    def make_likelihood(self, name: str, noise_std: float | None) -> Likelihood:
        if _checks.choice("likelihood", name, ["gaussian", "bernoulli"]) == "bernoulli":
            if noise_std is not None:
                raise ValueError("the Bernoulli likelihood has no noise_std")
            return Bernoulli(self.runs, self.dtype, self.device)
        if noise_std is None:
            return LearnedScale(self.head, self.runs, self.dtype, self.device)
        return KnownNoise(_checks.positive("noise_std", noise_std))

    def draw_unit_anchors(self, *shape: int) -> Tensor:
        """Standard normal draws, (runs, members, ...), that the prior turns into anchors."""
        return self.anchor_stream.normal(*shape)

    def draw_noise(self, rows: int) -> Tensor:
        """(runs, rows, members) perturbations, in units of the noise."""
        return self.noise_stream.normal(self.runs, rows, self.members)

    def embed(self, x: Tensor) -> Tensor:
        """(runs, rows, width) rows as the head's `forward` takes them."""
        return self._embed_encoded(self.head.encode(x))

    def outputs(self, x: Tensor, member: Tensor | None = None) -> Tensor:
        """(runs, members, rows, outputs) for (runs, rows, features), in the head's own units.

        With (runs,) `member`, only that one of each run's members is evaluated.
        """
        weights = self.solver.weights
        if member is not None:
            weights = {name: _pick(weight, member) for name, weight in weights.items()}
        return self.head.forward(weights, self.embed(x))

    def to_reward(self, outputs: Tensor) -> Tensor:
        """Float64 expected rewards for outputs of shape (runs, ...)."""
        flat = outputs.double().reshape(self.runs, 1, -1)
        return self.likelihood.to_reward(flat).view(outputs.shape)

    def learn(self, x: Tensor, arm: Tensor, reward: Tensor, noise: Tensor | None = None) -> None:
        """One round: `add`, and the solver's work."""
        self.add(x, arm, reward, noise)
        self.solver.train()

    def add(self, x: Tensor, arm: Tensor, reward: Tensor, noise: Tensor | None = None) -> None:
        """Takes in (runs, rows, features) inputs, with (runs, rows) arms and rewards."""
        before, self.count = self.count, self.count + x.shape[1]
        noise = self.draw_noise(x.shape[1]) if noise is None else noise
        x, recorded = self.head.encode(x), self.likelihood.record(x, arm, reward)
        given: tuple[Tensor, ...] = (x, arm, self._cast(recorded), self._cast(noise))
        if self.standardizer is not None:
            given = self._calibrate(self.standardizer, given, before)
        rows = Rows(self._embed_encoded(given[0]), *given[1:])
        self.solver.add(rows)
        newest = (part[:, -1:].clone() for part in rows[:4])
        self.recent.append(rows[:4] if rows.x.shape[1] == 1 else tuple(newest))

    def add_arms(self, count: int) -> None:
        """Appends arms, which start at the prior."""
        if self.head.arms is None or not self.head.per_arm:
            raise ValueError("to gain arms, a head needs arms and a linear last layer")
        old, self.head.arms = self.loss.anchors, self.head.arms + count
        fresh = self._draw_anchors()
        self.loss.anchors = {
            name: torch.cat([anchor, fresh[name][:, :, anchor.shape[2] :]], 2)
            for name, anchor in old.items()
        }
        self.loss.restored()
        self.solver.grow()

    def losses(self) -> dict[str, Tensor]:
        """The loss's two terms per row, (runs,) each; the data term is over the latest rows."""
        if not self.recent:
            return {}
        weights = self.solver.weights
        return {
            "data_loss": self.loss.data(weights, Rows(*join(self.recent))).mean((1, 2)),
            "anchor_loss": self.loss.anchor(weights).mean(1) / self.count,
        }

    def _calibrate(
        self, standardizer: Standardizer, given: tuple[Tensor, ...], before: int
    ) -> tuple[Tensor, ...]:
        """The rows to hand to the solver: all of them again, if the columns' scales were refitted.

        That happens whenever the count of rows doubles, until the scales are final.
        """
        if before < _CALIBRATION:
            self.early.append(given)
            if self.count.bit_length() > before.bit_length():
                given = join(self.early)
                self.early = [given] if self.count < _CALIBRATION else []
                standardizer.fit(given[0])
                self.solver.clear()
                self.recent.clear()
                return given
        standardizer.notice(given[0])
        return given

    def _embed_encoded(self, x: Tensor) -> Tensor:
        if self.standardizer is not None:
            x = self.standardizer(x)
        return self.head.embed(self._cast(x))

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.dtype is self.dtype else tensor.type(self.dtype)

    def _draw_anchors(self) -> Weights:
        anchors = {}
        for name, prior in self.head.priors().items():
            members = 1 if name in self.head.shared else self.members
            unit = self.draw_unit_anchors(self.runs, members, *prior.mean.shape)
            unit *= name not in self.head.centred
            anchors[name] = prior.to(self.device, torch.float64).draw(unit).to(self.dtype)
        return anchors

    def _supply_anchors(self, anchors: Tensor) -> None:
        shape = self.loss.flatten(self.loss.anchors).shape
        if anchors.shape[1:] != shape[1:]:
            raise ValueError(f"anchors must be {tuple(shape[1:])}, not {tuple(anchors.shape[1:])}")
        self.loss.anchors = self.loss.unflatten(anchors.to(self.device, self.dtype))


def _pick(weight: Tensor, member: Tensor) -> Tensor:
    """(runs, 1, ...): one member's weight for each run."""
    if weight.shape[1] == 1:
        return weight
    return weight[torch.arange(len(member), device=member.device), member].unsqueeze(1)
