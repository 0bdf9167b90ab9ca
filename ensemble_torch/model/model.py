"""An ensemble for each of many runs: a head, a loss and a solver, joined."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds, _memory
from ensemble_torch._arrays import cast
from ensemble_torch.heads import Head, LinearHead, MLPHead, played
from ensemble_torch.model import likelihoods
from ensemble_torch.model.draws import Draws, Randomness, gaussian
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.scaler import FollowingScaler, Scaler
from ensemble_torch.model.solvers.base import Solver
from ensemble_torch.model.solvers.buffer import Buffer
from ensemble_torch.model.solvers.closed_form import ClosedForm
from ensemble_torch.model.solvers.exact import ExactSolver
from ensemble_torch.model.solvers.gradient import SGD, Adam, GradientSolver
from ensemble_torch.model.solvers.kinds import build_solver
from ensemble_torch.model.solvers.last_layer import LastLayer
from ensemble_torch.model.solvers.optimizers import Optimizers
from ensemble_torch.model.tuner import Tuner
from ensemble_torch.model.tuning import schedule
from ensemble_torch.model.tuning.constants import Constants
from ensemble_torch.nn.draws import mixed, row_keys
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Streams

_DTYPES = {"float32": torch.float32, "float64": torch.float64}
MEMBERS, NETWORKS = 10, 5
_MOST_MEMBERS, _MOST_WEIGHTS = 600, 2**22  # For the default, which grows with the arms.
_HIDDEN = 64  # A guess, since a head is set up for a given number of members.
_LOG_GAIN = 5.0  # It widens a head's default prior to suit log-odds, or a count's logarithm.
_FITTED_ROWS = 8000  # `fit` trains on a shorter log as if it came again until it had this many.
_AT_ONCE = 4000  # Rows that pass through the members together, which bounds the memory.


class Model(Stateful):
    """`members` anchored models for each of `runs` runs, and all that they have learned.

    The settings are those of `EnsembleSampling`. Inputs and rewards are float64, in user units.
    Unless `noise_std` or a prior is given, a `tuner` finds the settings at each refit.
    """

    _saved = {name: name for name in ("count", "head", "scaler", "likelihood", "randomness")}
    _saved |= {"loss": "loss", "solver": "solver", "tuner": "tuner", "recent_rows": "recent"}

    def __init__(
        self,
        head: Head,
        runs: int,
        streams: Streams,
        members: int | None = None,
        noise_std: float | None = None,
        solver: _kinds.Spec = None,
        dtype: Any = None,
        likelihood: Any = "gaussian",
        forgetting: float = 0.0,
        draws: Draws = Draws(),  # noqa: B008
        networks: int | None = None,
        constants: Constants = Constants(),  # noqa: B008
        optimizer: _kinds.Spec = None,
    ) -> None:
        if _checks.number("forgetting", forgetting, 0, 1) == 1:
            raise ValueError("forgetting must be below 1: it is the share that each step forgets")
        self.runs, self.device, self.head = runs, streams.device, copy.deepcopy(head)
        self.user_units = noise_std is not None or head._has_prior
        family = likelihoods.find_family(likelihood)
        self.solver = build_solver(solver, self._default_solver(family, optimizer is not None))
        if optimizer is not None:
            if type(stepping := self.stepping) not in (Adam, SGD):
                raise ValueError('optimizer= replaces the steps of "last-layer", "adam" or "sgd"')
            stepping.optimizers = Optimizers(optimizer)  # type: ignore[attr-defined]
        name = str(dtype or self.solver.dtype).removeprefix("torch.")
        self.dtype = _DTYPES[_checks.choice("dtype", name, _DTYPES)]
        is_exact = isinstance(self.solver, ExactSolver)
        least = 1 if networks is None else _checks.whole("networks", networks)
        if members is None:
            members = max(least, self._default_members(draws))
        if _checks.whole("members", members) < least:
            raise ValueError(f"networks must be at most members, {members}, not {networks}")

        self.head.setup(runs, members, streams.open("head"), self.dtype, self.user_units)
        self.members, self.networks = members, self._networks(members, networks)
        _memory.require("this model", runs * self._bytes_without_rows(), self.device)
        self.likelihood = self._likelihood(family, noise_std, draws, constants)
        if family:  # The likelihood turns unit draws into weights, and applies their scale.
            draws = replace(draws, perturbation_scale=1.0)
        if draws.prior_scale is None:
            draws = replace(draws, prior_scale=float(not (head.linear or is_exact)))
        groups = 0 if self.user_units else self.networks if is_exact else int(not family)
        self.randomness = Randomness(draws, runs, self.members, self.networks, groups, streams)
        self.scaler = Scaler(self.head, self.dtype)
        if tuning := None if self.user_units else constants:
            self.scaler = FollowingScaler(self.head, self.dtype, runs, self.device, not family)
        parts = self.head, self.likelihood, self.randomness, self.scaler
        self.loss = Loss(*parts, 1 - forgetting, tuning)
        self.solver.start(self.loss, streams.open("replay"))
        self.tuner = Tuner(self.loss, self.solver) if tuning else None

        usual = schedule.EXACT_REFITS if is_exact else schedule.REFITS
        self.refits = self.solver.refreshes or (usual if tuning else 0)
        self.count, self.recent = 0, Buffer(limit=8)
        self.takes_arrays = self._takes_arrays() and not family
        """Whether `outputs`, and `learn` for one row, also take NumPy arrays, which are quicker."""

    def embed(self, x: Tensor) -> Tensor:
        """(runs, rows, width) rows as the head's `forward` takes them."""
        return self.scaler.embed(self.scaler.encode(x))

    def embed_played(self, x: Tensor) -> Tensor:
        """`embed` for rows that are learned, whose outliers may be clipped."""
        return self.scaler.embed_played(self.scaler.encode(x))

    def outputs(self, x: Tensor, member: Tensor | None = None) -> Tensor:
        """(runs, members, rows, outputs) for (runs, rows, features), in the head's own units.

        With (runs,) `member`, only that one of each run's members is evaluated.
        """
        if x.shape[1] > _AT_ONCE:
            parts = torch.as_tensor(x).split(_AT_ONCE, 1)
            return torch.cat([self.outputs(part, member) for part in parts], 2)
        return self.solver.outputs(self.embed(x), member)

    def to_reward(self, outputs: Tensor) -> Tensor:
        """Float64 expected rewards for outputs of shape (runs, ...)."""
        if self.user_units and self.likelihood.squared_error:
            return cast(outputs, torch.float64)
        flat = cast(outputs, torch.float64).reshape(self.runs, 1, -1)
        return self.scaler.to_reward(self.likelihood.mean(flat)).reshape(outputs.shape)

    def learn(self, x: Tensor, arm: Tensor, reward: Tensor, noise: Tensor | None = None) -> None:
        """Takes in (runs, rows, features) inputs with (runs, rows) arms and rewards, oldest first.

        It takes the same refits and gradient steps as learning them one at a time would. The
        exception is a large batch, which takes fewer refits and fewer, larger steps.
        """
        rows = x.shape[1]
        due = self._refits_in(rows, self.refits) if self.refits else []
        # Only an exact layer's refits cost much, and a gradient solver needs them all to keep up.
        if due and rows >= schedule.LARGE_BATCH and isinstance(self.solver, ExactSolver):
            due = self._few_refits(due[-1])
        self._take(self.scaler.encode(x), arm, reward, noise, due)

    def fit(self, x: Tensor, arm: Tensor, reward: Tensor, noise: Tensor | None = None) -> None:
        """`learn`, with as much training as the rows can use."""
        if not (rows := x.shape[1]):
            return
        if self.tuner and self.loss.retention == 1:
            order = _shuffled(x, arm, reward)
            x, arm = x.take_along_dim(order[..., None], 1), arm.gather(1, order)
            reward = reward.gather(1, order)
        due = self._few_refits(self.count + rows) if self.tuner else []
        passes = max(1, _FITTED_ROWS // rows) if self.tuner else 0
        self._take(self.scaler.encode(x), arm, reward, noise, due, passes)
        self.solver.converge()

    def add_arms(self, count: int) -> None:
        """Appends arms, which start at the prior."""
        if self.head.arms is None or not self.head.per_arm:
            raise ValueError("to gain arms, a head needs arms and a linear last layer")
        self.loss.add_arms(count)
        self.solver.grow()
        if self.tuner:
            self.tuner.add_arms(count)

    @property
    def stepping(self) -> Solver:
        """The solver that trains the hidden layers."""
        return self.solver.network if isinstance(self.solver, LastLayer) else self.solver

    @property
    def anchors(self) -> dict[str, Tensor]:
        """Laid out like the solver's weights."""
        return self.solver.anchors if isinstance(self.solver, ExactSolver) else self.loss.anchors

    @property
    def noise_std(self) -> Any:
        """The rewards' noise as given or as measured: a number, or (runs, 1). Clicks have 1."""
        is_measured = self.tuner is not None and isinstance(self.likelihood.std, Tensor)
        return self.tuner.noise if self.tuner and is_measured else self.likelihood.std

    def noise_level(self, arm: Tensor) -> Tensor:
        """(runs, rows): the unit of the perturbations of these arms' rows, in reward units."""
        level = torch.ones(arm.shape, dtype=torch.float64, device=self.device).unsqueeze(1)
        return (level * self.likelihood.std_of(arm)).squeeze(1) * self.scaler.unit()

    def strayed(self) -> Tensor:
        """(runs,): whether steps have carried the weights to where no minimum is likely to lie."""
        if isinstance(stepping := self.stepping, GradientSolver):
            return stepping.strayed()
        return torch.zeros(self.runs, dtype=torch.bool, device=self.device)

    def diagnostics(self) -> dict[str, Tensor]:
        """(runs,) figures: the loss's two terms for each row, and what the model has inferred."""
        figures = {}
        if self.recent.count:
            rows = self.scaler.rows(*self.recent.rows)
            outputs = played(self.solver.outputs(rows.x), rows.arm)
            anchor = self.loss.anchor(self.solver.weights, self.anchors)
            figures["data_loss"] = self.likelihood.loss(outputs, rows).mean((1, 2))
            figures["anchor_loss"] = anchor.mean(1) / self.count
        return figures | (self.tuner.diagnostics() if self.tuner and self.count else {})

    def _take(
        self,
        x: Tensor,
        arm: Tensor,
        reward: Tensor,
        noise: Tensor | None,
        due: list[int],
        passes: int = 1,
    ) -> None:
        """Learns encoded rows, with a refit at each count that is `due`. 0 passes only add them."""
        if not (total := x.shape[1]):
            return
        noise = self.randomness.noise(total) if noise is None else noise
        batch, start = (x, arm, cast(reward, torch.float64), noise), self.count
        for stop in due if start + total in due else [*due, start + total]:
            part = slice(self.count - start, stop - start)
            piece = batch if stop - self.count == total else tuple(a[:, part] for a in batch)
            rows = self.scaler.rows(*piece)
            self.solver.learn(rows, passes) if passes else self.solver.add(rows)
            self.recent.append(piece)
            self.count = stop
            if self.tuner:
                self.tuner.unseen.append((rows.raw, rows.arm, rows.noise))  # type: ignore[arg-type]
            if stop in due:
                self.tuner.refit(stop) if self.tuner else self.solver.refit(None)

    def _few_refits(self, last: int) -> list[int]:
        refits = min(self.refits, schedule.REFITS_IN_A_BATCH)
        return [*self._refits_in(last - 1 - self.count, refits), last]

    def _refits_in(self, rows: int, refits: int) -> list[int]:
        width = self.solver.own_width if isinstance(self.solver, ClosedForm) else 0
        arms = self.head.outputs if isinstance(self.solver, ExactSolver) else 0
        shortest = schedule.shortest_gap(width, arms)
        return schedule.refits_in(self.count, rows, refits, self.loss.retention, shortest)

    def _default_solver(self, family: likelihoods.Family | None, has_optimizer: bool) -> str:
        default = self.head._default_solver(self.user_units)
        if (has_optimizer and self.head.linear) or (family and not likelihoods.is_curved(family)):
            return "adam"
        # Only the Gaussian has a closed form. The others need their rows again.
        return "last-layer" if family and default == "closed-form" else default

    def _default_members(self, draws: Draws) -> int:
        """A batch explores no more arms than there are members, so many arms get more of them."""
        is_cheap = isinstance(self.solver, ExactSolver) and not self.user_units
        if not is_cheap or draws.given_anchors is not None:
            return MEMBERS
        arms, width = self.head.outputs, self.head.features + 1 + _HIDDEN * (not self.head.linear)
        affordable = min(_MOST_MEMBERS, _MOST_WEIGHTS // (arms * width))
        return max(MEMBERS, min(2 * arms - MEMBERS, affordable))

    def _networks(self, members: int, wanted: int | None) -> int:
        if not isinstance(self.solver, ExactSolver):
            if wanted not in (None, members):
                raise ValueError('only the "last-layer" solver lets members share networks')
            return members
        own_hidden = self.head.priors().keys() - {*self.head.per_arm, *self.head.shared}
        return 1 if self.head.linear or not own_hidden else wanted or min(NETWORKS, members)

    def _likelihood(
        self,
        family: likelihoods.Family | None,
        noise_std: float | None,
        draws: Draws,
        constants: Constants,
    ) -> likelihoods.Likelihood:
        if family:
            if noise_std is not None or draws.perturbation is not gaussian:
                raise ValueError(
                    "only the Gaussian likelihood has noise_std and a perturbation law"
                )
            gain = 1.0 if self.user_units else _LOG_GAIN
            return likelihoods.Weighted(family, gain, draws.perturbation_scale)
        if noise_std is None and self.user_units:
            raise ValueError(
                "prior_mean and prior_cov are in your units, so they need noise_std too; "
                "or leave all three out, and the agent finds the scale itself"
            )
        kind: type[likelihoods.SquaredError] = likelihoods.KnownNoise
        std: Tensor | float
        if noise_std is None:
            kind, shape = likelihoods.SquaredError, (self.runs, self.head.outputs)
            std = torch.full(shape, constants.first_noise, dtype=self.dtype, device=self.device)
        else:
            std = _checks.positive("noise_std", noise_std)
        return (likelihoods.Reweighted if draws.weigh_rows else kind)(std)

    def _takes_arrays(self) -> bool:
        solver, forgets_each_row = self.solver, self.loss.retention < 1 and not self.refits
        is_plain = type(solver) is ClosedForm and not forgets_each_row
        is_plain |= type(solver) is LastLayer and type(solver.network) is Adam
        is_one = self.runs == 1 and self.device.type == "cpu"
        return is_one and is_plain and type(self.head) in (LinearHead, MLPHead)

    def _bytes_without_rows(self) -> int:
        """For one run's members and an exact solver's covariances, with room to work on them."""
        shapes = {name: prior.mean.shape for name, prior in self.head.priors().items()}
        counts = {n: self.members if n in self.head.per_arm else self.networks for n in shapes}
        weights = sum(counts[name] * shape.numel() for name, shape in shapes.items())
        width = sum(shapes[name][1:].numel() for name in self.head.per_arm if name in shapes)
        width = min(width, 256) if self.head._is_users_network and not self.user_units else width
        covariances = self.networks * self.head.outputs * width**2
        copies = (4 if self.user_units and self.solver.refreshes == 0 else 10) * isinstance(
            self.solver, ExactSolver
        )
        return 8 * (10 * weights + copies * covariances)


def _shuffled(x: Tensor, arm: Tensor, reward: Tensor) -> Tensor:
    """(runs, rows): an order that looks random, and is the same however the rows came."""
    key = row_keys(torch.cat([x, arm.unsqueeze(2), reward.unsqueeze(2)], 2))
    # Sorting puts equal rows together, and their places part them again.
    return key.argsort(1)[:, mixed(torch.arange(x.shape[1], device=x.device)).argsort()]
