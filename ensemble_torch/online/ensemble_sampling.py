"""Ensemble sampling for one stream of decisions."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ensemble_torch import _checks, _kinds
from ensemble_torch._arrays import Array, as_array
from ensemble_torch.agents import ES
from ensemble_torch.gaussian import student_interval
from ensemble_torch.heads import Head, Weights
from ensemble_torch.model.draws import Law
from ensemble_torch.model.model import Model
from ensemble_torch.online.agent import OnlineAgent
from ensemble_torch.online.guards import exclusive, reading
from ensemble_torch.online.member import Member
from ensemble_torch.online.observation import Observation

if TYPE_CHECKING:
    from ensemble_torch.tables.encoding import TableEncoding

_SAVED_ROWS = 100


class EnsembleSampling(OnlineAgent):
    """Plays the best action of a random member, and trains each on its own perturbed rewards.

    This is `OnlineAgent` around `agents.ES`, with access to the members.

    Args:
        head: the members' model class.
        members: how many there are. By default 10, with a draw for each arm if arms are more.
        noise_std: the deviation of the rewards' noise, which by default is measured. With a linear
            head, or with a prior too, the model is then the paper's, in the user's units. Otherwise
            the agent finds the scales of the rewards and the columns.
        solver: "closed-form" (the default for linear heads), "last-layer" (for most networks
            without `noise_std`), "adam" (otherwise), "sgd", "newton", or a `Solver` object.
        seed: fixes all the agent's random draws. By default, a fresh one.
        dtype: float32 for the solvers that take gradient steps and float64 for the others.
        device: where the members live.
        networks: how many separate networks the "last-layer" solver spreads the members over; 5.
        temperature: `act` uses mean + temperature × (member − mean), and `predict` never does. By
            default it is "auto": 1 in the paper's model, and otherwise chosen by the agent.
        likelihood: "gaussian"; "bernoulli" for rewards between 0 and 1, such as clicks; "poisson"
            for counts; or a function from outputs and rewards to negative log likelihoods.
        optimizer: a function from a network's named parameters to a `torch.optim` optimiser, or to
            one and its scheduler. It takes the place of the solver's own steps.
        forgetting: the share of its weight that an observation loses to each later one.
        exploration_floor: the chance of choosing uniformly among the allowed actions.
        anchors: (members, size) anchors to use instead of draws from the prior.
        encoding: turns DataFrames and dicts given as x into features; it is saved with the agent.
        prior_scale, perturbation_scale: multiply the deviations of the anchors and of the
            perturbations. 0 turns that source of randomness off.
        perturbation: their law: "gaussian", "signs", "sphere", or a function of a stream and a
            shape.
    """

    _saved = {"latest_perturbations": "_saved_perturbations"}
    _builds_its_agent = True
    _agent: ES

    def __init__(
        self,
        head: Head,
        members: int | None = None,
        noise_std: float | None = None,
        solver: _kinds.Spec = None,
        seed: int | None = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
        *,
        networks: int | None = None,
        temperature: float | str | None = None,
        likelihood: Any = "gaussian",
        optimizer: _kinds.Spec = None,
        forgetting: float = 0.0,
        exploration_floor: float = 0.0,
        anchors: Any = None,
        encoding: "TableEncoding | None" = None,
        prior_scale: float = 1.0,
        perturbation_scale: float = 1.0,
        perturbation: Law | str = "gaussian",
    ) -> None:
        if not isinstance(head, Head):
            raise ValueError(f"head must be a Head, such as MLPHead(features, arms), not {head!r}")
        agent = ES(
            members,
            head=head,
            networks=networks,
            temperature=temperature,
            noise_std=noise_std,
            solver=solver,
            dtype=dtype,
            likelihood=likelihood,
            optimizer=optimizer,
            forgetting=forgetting,
            anchors=anchors,
            prior_scale=prior_scale,
            perturbation_scale=perturbation_scale,
            perturbation=perturbation,
        )
        options: dict[str, Any] = {"exploration_floor": exploration_floor, "encoding": encoding}
        shape = head.features - head.traits.context, head.traits.arm_names or head.arms
        super().__init__(agent, *shape, seed, device, context=head.traits.context, **options)

    @reading
    def predict(self, x: Any = None, *, context: Any = None) -> Tensor:
        """Returns every member's expected rewards, as (members, actions).

        NaN pads a ragged batch, and stands for an arm that was retired long ago.
        """
        seen = self.input_parser.observation(x, context, self.encoding)
        rewards = self._model.acting.to_reward(self._outputs(seen)[None])[0]
        return rewards if seen.batched else rewards[0]

    @reading
    def interval(
        self, x: Any = None, level: float = 0.9, *, context: Any = None
    ) -> tuple[Tensor, Tensor]:
        """Estimates where each action's expected reward lies, with the chance `level`.

        Returns:
            The lower and the upper ends, each as (actions,) after any batch axis.
        """
        if _checks.number("level", level, 0, 1) in (0, 1) or self._model.members < 2:
            raise ValueError("an interval needs a level between 0 and 1, and two members or more")
        seen = self.input_parser.observation(x, context, self.encoding)
        ends = torch.stack(student_interval(self._outputs(seen), level))  # Before any link.
        low, high = self._model.acting.to_reward(ends[None])[0]
        return (low, high) if seen.batched else (low[0], high[0])

    @exclusive
    def member(self, index: int) -> nn.Module:
        """Copies one member as a differentiable module, whose output is that member's `predict`."""
        index = int(_checks.indices("member", index, self._model.members))
        arms = self.input_parser.arms
        slots = arms.spread(np.arange(len(arms.held)), -1) if arms and arms.freed else None
        return Member(self._model, index, slots)

    @exclusive
    def add_arm(self, name: Any = None) -> int:
        """Adds an arm that starts at the prior, and returns its index."""
        arms, index = self.input_parser.arms, self.arms or 0
        encoded = (self.encoding.arms if self.encoding else None) or ()
        if name is None and index < len(encoded):
            name = encoded[index]
        names = arms.with_name(name) if arms else None
        self._take_arms(None, 1)
        assert arms is not None
        arms.add(names)
        texts = tuple(map(str, arms.labels))
        if self.encoding and encoded and encoded[: index + 1] != texts:
            self.encoding = replace(self.encoding, arms=texts)
        return index

    @exclusive
    def retire_arm(self, arm: Any) -> None:
        """Stops choosing an arm. It keeps its index, and late rewards for it are still taken.

        The model holds as many of the latest retired arms as there are live ones, and at least
        ten. It frees the others' weights and rows.
        """
        super().retire_arm(arm)
        arms = self.input_parser.arms
        if arms and self._model.can_free_arms() and (kept := arms.free_oldest()) is not None:
            self._take_arms(kept)

    @property
    @reading
    def anchors(self) -> Tensor:
        """A copy of each member's prior draw, as (members, size), laid out like `weights`."""
        return self._flat(self._model.solver.current_anchors())

    @property
    @reading
    def weights(self) -> Tensor:
        """A copy of each member's weights, as (members, size). A linear head's go arm after arm.

        Where the agent finds the scales, they are for standardised rows. An exact last layer on a
        network then has more weights than the head, so this raises ValueError: use `member`.
        """
        return self._flat(self._model.acting.predictor.weights)

    @property
    @reading
    def perturbations(self) -> Tensor:
        """The (rows, members) perturbations of the latest `update` or `observe`, in reward units.

        A saved agent keeps those of the last 100 rows, so a large batch does not swell its file.
        """
        arms, noise = map(self.chooser.tensor, self._teacher.perturbations)
        return noise * self._model.acting.noise_level(arms[None] * bool(self.arms)).T

    @property
    def _saved_perturbations(self) -> tuple[Array, Array]:
        arms, noise = self._teacher.perturbations
        return arms[-_SAVED_ROWS:], noise[-_SAVED_ROWS:]

    @_saved_perturbations.setter
    def _saved_perturbations(self, saved: tuple[Array, Array]) -> None:
        self._teacher.perturbations = saved

    @property
    def _model(self) -> Model:
        return self._agent.model

    def _flat(self, weights: Weights) -> Tensor:
        solver = self._model.solver
        if solver.is_exact and solver.layers.own_width < solver.layers.width:
            raise ValueError(
                "this agent's last layer has weights beyond the head's own, so those alone are not "
                "the model; agent.member(m) is all of one member, as a torch module"
            )
        per_arm = {name: weights[name] for name in self._model.head.per_arm if name in weights}
        for name, weight in per_arm.items():
            per_arm[name] = self._for_all_arms(as_array(weight.movedim(2, -1))).movedim(-1, 2)
        return self._model.loss.flatten(weights | per_arm)[0]

    def _for_all_arms(self, values: Array) -> Tensor:
        arms = self.input_parser.arms
        return self.chooser.tensor(arms.spread(values, np.nan) if arms else values)

    def _take_arms(self, kept: Array | None, added: int = 0) -> None:
        """Keeps the model's arms in these slots, or all of them, and appends new ones."""
        self._model.take_arms(slice(None) if kept is None else self.chooser.tensor(kept), added)
        self._agent.task = replace(self._agent.task, actions=self._model.head.outputs)
        if kept is not None:
            arms, noise = self._teacher.perturbations
            is_kept = np.isin(arms, kept)
            self._teacher.perturbations = np.searchsorted(kept, arms[is_kept]), noise[is_kept]
        self.restored()

    def _outputs(self, seen: Observation) -> Tensor:
        """Returns (batch, members, actions) outputs in the head's units, with NaN for padding."""
        outputs = self.chooser.outputs(seen)
        outputs[np.isinf(outputs)] = np.nan
        return self._for_all_arms(outputs)

    def _unit_noise(self, perturbations: Any, rows: int) -> Array:
        model = self._model
        if not (model.loss.noise_std and model.loss.likelihood.squared_error):
            raise ValueError("perturbations are in your units, so they need noise_std")
        given = self.input_parser.perturbations(perturbations, rows, model.members)
        return given / model.loss.noise_std
