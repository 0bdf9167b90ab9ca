"""The base of agents that learn a head."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _kinds
from ensemble_torch.agents.base import Agent
from ensemble_torch.agents.choice import sampled_law
from ensemble_torch.data import Task
from ensemble_torch.ensemble import Ensemble
from ensemble_torch.heads import Head
from ensemble_torch.heads.kinds import build_head
from ensemble_torch.streams import Stream, Streams


class ModelAgent(Agent):
    """An agent whose `model` is an `Ensemble`. A new one needs only `scores`.

    `head` is a head, its name, or a table of its "kind" and settings. The head, its prior and
    `noise_std` default to the task's true model if it has one, and otherwise to a linear head
    that finds its own units, which `noise_std="auto"` asks for anywhere.
    """

    members = 1
    model_class = Ensemble

    def __init__(
        self,
        head: _kinds.Spec = None,
        noise_std: float | str | None = None,
        solver: _kinds.Spec = None,
        dtype: Any = None,
        likelihood: str = "gaussian",
        forgetting: float = 0.0,
    ) -> None:
        self.head, self.noise_std, self.solver = head, noise_std, solver
        self.dtype, self.likelihood, self.forgetting = dtype, likelihood, forgetting

    transient = ("head", "solver", "run")

    def setup(self) -> None:
        self.model = self.make_model(self.task, self.runs, self.streams)
        self.run = torch.arange(self.runs, device=self.device)

    def make_model(self, task: Task, runs: int, streams: Streams) -> Ensemble:
        noise_std: Any = task.noise_std if self.noise_std is None else self.noise_std
        if self.noise_std == "auto" or (self.noise_std is None and self.likelihood != "gaussian"):
            noise_std = None
        return self.model_class(
            self._make_head(task, with_prior=noise_std is not None),
            runs,
            streams,
            members=self.members,
            noise_std=noise_std,
            solver=self.solver,
            dtype=self.dtype,
            likelihood=self.likelihood,
            forgetting=self.forgetting,
        )

    def as_rows(self, x: Tensor) -> Tensor:
        """(runs, rows, features): the candidates, or the context as one row."""
        return x if self.task.candidates else x.unsqueeze(1)

    def outputs(self, x: Tensor, member: Tensor | None = None) -> Tensor:
        """(runs, members, actions) in the head's own units; only (runs,) `member`'s if given."""
        return self.model.outputs(self.as_rows(x), member).flatten(2)

    def played_row(self, x: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The (runs, 1, features) input and the (runs, 1) output that an action stands for."""
        if self.task.candidates:
            return x[self.run, action].unsqueeze(1), action.new_zeros(self.runs, 1)
        return x.unsqueeze(1), action.unsqueeze(1)

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        self.model.learn(*self.played_row(x, action), reward.unsqueeze(1))

    def diagnostics(self, x: Tensor) -> dict[str, Tensor]:
        return self.model.losses()

    def bytes_per_run(self, task: Task, steps: int) -> int:
        model = self.make_model(task, 1, Streams(0))
        widest = max(max(prior.mean.shape) for prior in model.loss.priors.values())
        rows = getattr(model.solver, "batch_size", 1) + (task.actions if task.candidates else 1)
        activations = (
            8 * self.members * (3 * task.actions + (0 if model.head.linear else rows * widest))
        )
        early = 0 if model.standardizer is None else 32 * min(steps, 1024) * (widest + self.members)
        return model.solver.bytes_per_run(steps) + activations + early

    def _make_head(self, task: Task, with_prior: bool) -> Head:
        head = self.head if isinstance(self.head, Head) else self._build_head(task, with_prior)
        if (head.features, head.arms) != (task.features, task.arms):
            raise ValueError(f"this task needs features={task.features} and arms={task.arms}")
        return head

    def _build_head(self, task: Task, with_prior: bool) -> Head:
        known = dict(task.head or {"kind": "linear"})
        if not with_prior:
            known = {key: value for key, value in known.items() if not key.startswith("prior_")}
        kind, settings = _kinds.split({} if self.head is None else self.head)
        spec = known | settings if kind in (None, known["kind"]) else settings | {"kind": kind}
        return build_head(spec, features=task.features, arms=task.arms)


class Sampler(ModelAgent):
    """An agent that plays a fresh random draw of the scores, and can make many draws at once."""

    @abstractmethod
    def _sample(self, x: Tensor, random: Stream, draws: int) -> Tensor:
        """(runs, draws, actions) scores."""

    def scores(self, x: Tensor) -> Tensor:
        return self._sample(x, self.random, 1).squeeze(1)

    def law(self, x: Tensor, random: Stream) -> Tensor:
        return sampled_law(lambda draws: self._sample(x, random, draws))


class PointEstimate(Ensemble):
    """Members with no perturbations. A linear one is the posterior mean.

    A network keeps a random anchor, without which its hidden units would all be the same.
    """

    def draw_unit_anchors(self, *shape: int) -> Tensor:
        return super().draw_unit_anchors(*shape) * (not self.head.linear)

    def draw_noise(self, rows: int) -> Tensor:
        return torch.zeros(self.runs, rows, self.members, dtype=self.dtype, device=self.device)
