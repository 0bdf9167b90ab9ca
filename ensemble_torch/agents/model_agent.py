"""The bases of agents that learn a head."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch.agents.base import Agent
from ensemble_torch.data import Task
from ensemble_torch.heads import Head
from ensemble_torch.heads.kinds import build_head
from ensemble_torch.model.draws import Draws
from ensemble_torch.model.model import MEMBERS, Model
from ensemble_torch.model.tuning.constants import Constants
from ensemble_torch.model.tuning.exploration import explored, sample_mean, temperatures
from ensemble_torch.solvers import Solver
from ensemble_torch.streams import Streams


class ModelAgent(Agent):
    """An agent whose `model` is an `Model`. A new one needs only `scores`.

    `head` is a head, its name, or a table of its "kind" and settings. The head, its prior and
    `noise_std` default to the task's true model if it has one, and otherwise to a linear head
    that measures the noise, which `noise_std="auto"` asks for anywhere.
    """

    _saved = {"model": "model"}
    transient: ClassVar[tuple[str, ...]] = ("head", "solver", "run", "noise_std", "dtype")
    transient += ("likelihood", "forgetting", "_networks", "_temperature", "_may_add_members")
    transient += ("_optimizer",)
    members = 1
    _may_add_members = False  # Whether `members` is a default, which the model may raise.
    _constants = Constants()
    _has_temperature = True
    _default_temperature: ClassVar[float | str] = "auto"
    _default_head = "linear"

    def __init__(
        self,
        head: _kinds.Spec = None,
        noise_std: float | str | None = None,
        solver: _kinds.Spec = None,
        dtype: Any = None,
        likelihood: Any = "gaussian",
        forgetting: float = 0.0,
        *,
        networks: int | None = None,
        temperature: float | str | None = None,
        optimizer: _kinds.Spec = None,
    ) -> None:
        if temperature is not None and not self._has_temperature:
            raise ValueError(f"{type(self).__name__} takes no temperature")
        given = self._default_temperature if temperature is None else temperature
        if isinstance(given, str) and given != "auto":
            raise ValueError(f'temperature must be a number or "auto", not {given!r}')
        self._temperature = None if given == "auto" else _checks.number("temperature", given, 0)
        """None leaves it to the model."""
        self._networks, self._optimizer = networks, optimizer
        self.head, self.noise_std, self.solver = head, noise_std, solver
        self.dtype, self.likelihood, self.forgetting = dtype, likelihood, forgetting

    def setup(self) -> None:
        self.model = self.make_model(self.task, self.runs, self.streams)
        self.members = self.model.members
        self.run = torch.arange(self.runs, device=self.device)

    def make_model(self, task: Task, runs: int, streams: Streams) -> Model:
        noise_std: Any = task.noise_std if self.noise_std is None else self.noise_std
        if self.noise_std == "auto" or (self.noise_std is None and self.likelihood != "gaussian"):
            noise_std = None
        # Where a task has a prior and no Gaussian noise, that prior is of the log-odds.
        clicks = self.likelihood == "bernoulli" and self.noise_std is task.noise_std is None
        head = self._make_head(task, with_prior=noise_std is not None or clicks)
        solver, draws = self._make_solver(streams), self._draw_settings()
        settings = (
            self.dtype,
            self.likelihood,
            self.forgetting,
            draws,
            self._networks,
            self._constants,
        )
        members = None if self._may_add_members and self.members == MEMBERS else self.members
        return Model(head, runs, streams, members, noise_std, solver, *settings, self._optimizer)

    def as_rows(self, x: Tensor) -> Tensor:
        """(runs, rows, features): the candidates, or the context as one row."""
        return x if self.task.candidates else x.unsqueeze(1)

    def outputs(self, x: Tensor, member: Tensor | None = None) -> Tensor:
        """(runs, members, actions) in the head's own units; only (runs,) `member`'s if given."""
        return self.model.outputs(self.as_rows(x), member).flatten(2)

    def tempered(self, scores: Tensor) -> Tensor:
        """All the members' `outputs`, moved towards their mean by the agent's temperature."""
        mean = scores.mean(-2, keepdim=True)
        return self._tempered_draws(scores, mean, lambda: scores.std(-2, False, True))

    def played_row(self, x: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The (runs, 1, features) input and the (runs, 1) output that an action stands for."""
        if self.task.candidates:
            return x[self.run, action].unsqueeze(1), action.new_zeros(self.runs, 1)
        return x.unsqueeze(1), action.unsqueeze(1)

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        self.model.learn(*self.played_row(x, action), reward.unsqueeze(1))

    def batch_outputs(self, x: Tensor) -> Tensor:
        """(runs, steps, members, actions): `outputs` for many steps."""
        runs, steps = x.shape[:2]
        if steps == 1:
            outputs = self.model.outputs(x[:, 0] if self.task.candidates else x)
            return outputs.reshape(runs, 1, outputs.shape[1], -1)
        outputs = self.model.outputs(x.flatten(1, -2))
        return outputs.reshape(runs, outputs.shape[1], steps, -1).transpose(1, 2)

    def batch_estimates(self, x: Tensor, count: int) -> Tensor:
        return self.model.to_reward(self.batch_outputs(x)).mean(2)

    def learn_batch(self, played: Tensor, action: Tensor, reward: Tensor) -> None:
        self.model.learn(played, action * (not self.task.candidates), reward)

    def fit_batch(self, played: Tensor, action: Tensor, reward: Tensor) -> None:
        self.model.fit(played, action * (not self.task.candidates), reward)

    def reward_bounds(self) -> tuple[float, float]:
        return self.model.likelihood.bounds

    def diagnostics(self, x: Tensor) -> dict[str, Tensor]:
        return self._figures()

    def bytes_per_run(self, task: Task, steps: int) -> int:
        model = self.make_model(task, 1, Streams(0))
        widest = max(max(prior.mean.shape) for prior in model.loss.priors.values())
        rows = getattr(model.stepping, "batch_size", 1) + (task.actions if task.candidates else 1)
        # An exact last layer copies each network's hidden units, and into float64.
        copies = 2 * model.members if model.stepping is model.solver else 8 * model.networks
        activations = 3 * model.members * task.actions + copies * rows * widest * (
            not model.head.linear
        )
        unseen = 0 if model.user_units else 4 * steps * (widest + model.members)
        return model.solver.bytes_per_run(steps) + 8 * activations + unseen

    def _tempered_draws(self, draws: Tensor, mean: Tensor, std: Callable[[], Tensor]) -> Tensor:
        """(runs, count, actions) draws from a law with this mean, all in the head's own units.

        `std` gives the law's deviation, which only a temperature of "auto" needs.
        """
        if self._temperature is not None or (tuner := self.model.tuner) is None:
            return self._at_fixed_temperature(draws, mean)
        if not self.model.count:
            return 0 * draws
        rewards, centre, upper = map(self.model.to_reward, (draws, mean, mean + std()))
        forecast = rewards - centre, centre, (upper - centre).square()
        return mean + temperatures(*forecast, tuner.exploration, tuner.constants) * (draws - mean)

    def _tempered_rewards(self, members: Any) -> Any:
        """All the members' (runs, ..., members, actions) rewards, as a tensor or an array."""
        if self._temperature is not None or (tuner := self.model.tuner) is None:
            return self._at_fixed_temperature(members)
        if not self.model.count:
            return 0 * members  # Nothing is known, and a tie spreads a first batch most evenly.
        return explored(members, tuner.exploration, tuner.constants)

    def _at_fixed_temperature(self, samples: Any, mean: Any = None) -> Any:
        if self._temperature is None or self._temperature == 1:
            return samples
        mean = sample_mean(samples) if mean is None else mean
        return mean + self._temperature * (samples - mean)

    def _figures(self) -> dict[str, Tensor]:
        """The diagnostics that need no x."""
        figures, tuner = self.model.diagnostics(), self.model.tuner
        if not (self._has_temperature and self.model.count):
            return figures
        if self._temperature is None and tuner:
            return figures | {"temperature": tuner.exploration.temperature[:, 0]}
        given = 1.0 if self._temperature is None else self._temperature
        return figures | {"temperature": torch.full_like(self.run, given, dtype=torch.float64)}

    def _scores_as_rewards(self, scores: Tensor) -> Tensor:
        return self.model.to_reward(scores)

    def _draw_settings(self) -> Draws:
        return Draws()

    def _make_solver(self, streams: Streams) -> _kinds.Spec:
        return self.solver

    def _solver_setting(self) -> _kinds.Spec:
        """The `solver` that builds this agent again, with the defaults that it took."""
        return self.model.solver

    def _make_head(self, task: Task, with_prior: bool) -> Head:
        head = self.head if isinstance(self.head, Head) else self._build_head(task, with_prior)
        if (head.features, head.arms) != (task.features, task.arms):
            raise ValueError(f"this task needs features={task.features} and arms={task.arms}")
        return head

    def _build_head(self, task: Task, with_prior: bool) -> Head:
        known = dict(task.head or {"kind": self._default_head})
        if not with_prior:
            known = {key: value for key, value in known.items() if not key.startswith("prior_")}
        kind, settings = _kinds.split({} if self.head is None else self.head)
        spec = known | settings if kind in (None, known["kind"]) else settings | {"kind": kind}
        return build_head(spec, task.context, features=task.features - task.context, arms=task.arms)


class PointEstimateAgent(ModelAgent):
    """Its model has one member and no perturbations: the posterior mean, if it is linear."""

    def _draw_settings(self) -> Draws:
        return Draws(perturbation_scale=0.0, prior_scale=None)


class NetworkAgent(ModelAgent):
    """An agent for Gaussian rewards. It defaults to Adam, and to the task's model or an MLP."""

    _default_head = "mlp"

    def make_model(self, task: Task, runs: int, streams: Streams) -> Model:
        if self.likelihood != "gaussian":
            raise ValueError('this agent needs the Gaussian likelihood; "es" also takes clicks')
        return super().make_model(task, runs, streams)

    def refuse_forgetting(self) -> None:
        if self.forgetting:
            raise ValueError('this agent cannot forget; "es" and "neural-linear" can')

    def _make_solver(self, streams: Streams) -> _kinds.Spec:
        if isinstance(self.solver, Solver):
            return self.solver
        kind, settings = _kinds.split({} if self.solver is None else self.solver)
        return {"kind": kind or "adam", **settings}
