"""The bases of agents that learn a head."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch.agents.base import Agent
from ensemble_torch.data import Task
from ensemble_torch.exploration import Exploration, explored, sample_mean
from ensemble_torch.heads import Head
from ensemble_torch.heads.kinds import build_head
from ensemble_torch.heads.wrapper import without_curves
from ensemble_torch.model import figures
from ensemble_torch.model.draws import Draws
from ensemble_torch.model.model import Model
from ensemble_torch.model.solvers.kinds import build_solver
from ensemble_torch.model.tuning.constants import Constants
from ensemble_torch.storage.state import replaced
from ensemble_torch.streams import Streams


class ModelAgent(Agent):
    """An agent whose `model` is a `Model`. A new one needs only `scores`.

    `head` is a head, its name, or a table of its "kind" and settings. The head, its prior and
    `noise_std` default to the task's true model if it has one, and otherwise to a linear head
    that measures the noise, which `noise_std="auto"` asks for anywhere.
    """

    _saved = {"model": "model"}
    transient: ClassVar[tuple[str, ...]] = ("head", "solver", "run", "noise_std", "dtype")
    transient += ("likelihood", "forgetting", "_networks", "fixed_temperature", "_optimizer")
    transient += ("_may_curve",)
    members = 1
    _constants = Constants()
    _has_temperature = _may_curve = True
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
        self.fixed_temperature = (
            None if given == "auto" else _checks.number("temperature", given, 0)
        )
        """None leaves it to the model."""
        self._networks, self._optimizer = networks, optimizer
        self.head, self.noise_std, self.solver = head, noise_std, solver
        self.dtype, self.likelihood, self.forgetting = dtype, likelihood, forgetting

    def setup(self) -> None:
        self.model = self.make_model(self.task, self.runs, self.streams)
        self.run = torch.arange(self.runs, device=self.device)

    def make_model(self, task: Task, runs: int, streams: Streams) -> Model:
        noise_std: Any = task.noise_std if self.noise_std is None else self.noise_std
        if self.noise_std == "auto" or (self.noise_std is None and self.likelihood != "gaussian"):
            noise_std = None
        # Where a task has a prior and no Gaussian noise, that prior is of the log-odds.
        clicks = self.likelihood == "bernoulli" and self.noise_std is task.noise_std is None
        head = self._make_head(task, with_prior=noise_std is not None or clicks)
        solver, draws = self._make_solver(streams), self._draw_settings()
        settings = self.dtype, self.likelihood, self.forgetting, draws, self._networks
        others = self._constants, self._optimizer
        return Model(head, runs, streams, self.members, noise_std, solver, *settings, *others)

    def with_sizes(self, members: int, networks: int) -> "ModelAgent":
        """Returns an unstarted copy that has these numbers, whatever the defaults are."""
        return replaced(self, members=members, _networks=networks)

    def as_rows(self, x: Tensor) -> Tensor:
        """(runs, rows, features): the candidates, or the context as one row."""
        return x if self.task.candidates else x.unsqueeze(1)

    def outputs(self, x: Tensor, member: Tensor | None = None) -> Tensor:
        """Returns the members' expected rewards, at their full spread.

        Args:
            x: as `scores` gets it.
            member: (runs,): the only one of each run's members to evaluate.

        Returns:
            (runs, members, actions), or (runs, 1, actions) for one member.
        """
        return self.model.acting.to_reward(self._head_outputs(x, member))

    def tempered(self, scores: Tensor) -> Tensor:
        """Moves all the members' (runs, members, actions) scores towards their mean."""
        if scores.ndim < 3 or scores.shape[-2] != self.members:
            raise ValueError(
                f"tempered needs all {self.members} members' scores, as outputs(x) gives them, but "
                f"got the shape {tuple(scores.shape)}; pick a member afterwards"
            )
        return self._tempered(scores)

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
            outputs = self.model.acting.outputs(x[:, 0] if self.task.candidates else x)
            return outputs.reshape(runs, 1, outputs.shape[1], -1)
        outputs = self.model.acting.outputs(x.flatten(1, -2))
        return outputs.reshape(runs, outputs.shape[1], steps, -1).transpose(1, 2)

    def batch_estimates(self, x: Tensor, count: int) -> Tensor:
        return self.model.acting.to_reward(self.batch_outputs(x)).mean(2)

    def learn_batch(self, played: Tensor, action: Tensor, reward: Tensor, *more: Any) -> Any:
        """Takes in a batch. `more` are any further arguments of `Model.learn`."""
        arm = 0 * action if self.task.candidates else action
        return self.model.learn(played, arm, reward, *more)

    def fit_batch(self, played: Tensor, action: Tensor, reward: Tensor) -> None:
        ModelAgent.learn_batch(self, played, action, reward, None, None, True)

    def reward_bounds(self) -> tuple[float, float]:
        return self.model.loss.likelihood.bounds

    def diagnostics(self, x: Tensor) -> dict[str, Tensor]:
        return self.model_figures()

    def bytes_per_run(self, task: Task, steps: int) -> int:
        model = self.make_model(task, 1, Streams(0))
        widest = max(max(prior.mean.shape) for prior in model.loss.priors.values())
        batch = getattr(model.solver.stepping, "batch_size", 1)
        rows = 0 if model.head.linear else batch + (task.actions if task.candidates else 1)
        # An exact last layer copies each network's hidden units, and into float64.
        copies = 2 * model.members if model.solver.stepping is model.solver else 8 * model.networks
        activations = 3 * model.members * task.actions + copies * rows * widest
        unseen = 4 * steps * (widest + model.members) * bool(model.refits)
        return model.solver.bytes_per_run(steps) + 8 * activations + unseen

    def model_figures(self) -> dict[str, Tensor]:
        """Returns the diagnostics that need no x."""
        found, rule = figures.figures(self.model), self._exploration
        if self._has_temperature and self.model.acting.count:
            fixed = 1.0 if self.fixed_temperature is None else self.fixed_temperature
            given = torch.full_like(self.run, fixed, dtype=torch.float64)
            found["temperature"] = rule.temperature[:, 0] if rule else given
        return found

    @property
    def _exploration(self) -> Exploration | None:
        """The rule that sets each score's temperature, unless one number does."""
        return self.model.acting.exploration if self.fixed_temperature is None else None

    @property
    def _is_tempered(self) -> bool:
        return self.fixed_temperature not in (None, 1) or bool(self._exploration)

    def _head_outputs(self, x: Tensor, member: Tensor | None = None) -> Tensor:
        """`outputs` in the head's own units, in which a posterior is Gaussian."""
        return self.model.acting.outputs(self.as_rows(x), member).flatten(2)

    def _tempered(self, rewards: Any, mean: Any = None, variance: Any = None) -> Any:
        """Narrows (runs, ..., samples, actions) rewards, of which the moments may be known."""
        if (rule := self._exploration) and not self.model.acting.count:
            return 0 * rewards  # Nothing is known, and a tie spreads a first batch most evenly.
        if not self._is_tempered:
            return rewards
        mean = sample_mean(rewards) if mean is None else mean
        if rule:
            return explored(rewards, rule, self.model.loss.constants, mean, variance)
        return mean + self.fixed_temperature * (rewards - mean)

    def _tempered_draws(self, draws: Tensor, mean: Tensor, std: Callable[[], Tensor]) -> Tensor:
        """Returns scores for (runs, count, actions) draws from a law in the head's own units.

        `std` gives the law's deviation, which only a temperature of "auto" needs.
        """
        rewards, centre = map(self.model.acting.to_reward, (draws, mean))
        upper = self.model.acting.to_reward(mean + std()) if self._exploration else centre
        return self._tempered(rewards, centre, (upper - centre) ** 2)

    def _draw_settings(self) -> Draws:
        return Draws()

    def _make_solver(self, streams: Streams) -> _kinds.Spec:
        return self.solver

    def solver_setting(self) -> _kinds.Spec:
        """The `solver` that builds this agent again, with the defaults that it took."""
        return self.model.solver

    def _make_head(self, task: Task, with_prior: bool) -> Head:
        head = self.head if isinstance(self.head, Head) else self._build_head(task, with_prior)
        if (head.features, head.arms) != (task.features, task.arms):
            raise ValueError(f"this task needs features={task.features} and arms={task.arms}")
        return head if self._may_curve else without_curves(head)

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
        return build_solver(self.solver, "adam")
