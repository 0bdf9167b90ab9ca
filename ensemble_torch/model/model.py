"""The model of an agent: a head, a loss and a solver, for each of many runs."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds, _locks, _memory
from ensemble_torch._arrays import cast
from ensemble_torch.data import join, of_arms
from ensemble_torch.heads import Head, LinearHead, MLPHead, played
from ensemble_torch.model import finding, likelihoods
from ensemble_torch.model.draws import Draws, Randomness, gaussian
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.scaler import FollowingScaler, Scaler
from ensemble_torch.model.solvers.buffer import Buffer
from ensemble_torch.model.solvers.closed_form import ClosedForm
from ensemble_torch.model.solvers.gradient import Adam
from ensemble_torch.model.solvers.kinds import build_solver
from ensemble_torch.model.solvers.last_layer import LastLayer
from ensemble_torch.model.tuning import schedule
from ensemble_torch.model.tuning.constants import AS_GIVEN, Constants
from ensemble_torch.nn.draws import mixed, row_keys
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Streams

_DTYPES = {"float32": torch.float32, "float64": torch.float64}
MEMBERS, NETWORKS = 10, 5
_CHEAP = 2**21  # Numbers in all the arms' covariances, for a pass over them at each decision.
_SETTLED, _MOST_SETTLING = 0.25, 8  # A move in log-odds or log rate, and a number of refits.
_YOUNG, _PARTS = 128, 8  # Up to that many rows, a heavy one comes in up to this many parts.
_FITTED_ROWS = 8000  # `fit` trains on a shorter log as if it came again until it had this many.
_AT_ONCE = 4000  # Rows that pass through the members together, which bounds the memory.
_TAKE_ARRAYS = {LinearHead, MLPHead, ClosedForm, LastLayer, Adam}  # But not their subclasses.


class Model(Stateful):
    """Holds an agent's members, for each of many runs, and all that they have learned.

    Inputs and rewards are float64, in the user's units. Unless `noise_std` or a prior is given, the
    model estimates its `settings` again at each *refit*, a few times for each doubling of the rows.
    `EnsembleSampling` says more about the arguments that it shares.

    Args:
        head: the members' model class. It is copied.
        runs: the number of independent runs, which is the first axis of every tensor.
        streams: the source of all random draws. It also gives the device.
        members: the number in each run.
        noise_std: the deviation of the rewards' noise. None measures it.
        solver: a name, a table of settings or a `Solver`. None chooses one to suit the head.
        dtype: float32 or float64. By default, the solver's.
        likelihood: "gaussian", "bernoulli", "poisson", or a negative log likelihood.
        forgetting: the share of its weight that a row loses to each later one.
        draws: the distributions and the scales of the anchors and the perturbations.
        networks: how many separate networks the "last-layer" solver spreads the members over.
        constants: the fixed numbers with which a refit finds the settings.
        optimizer: builds a `torch.optim` optimiser, which replaces the solver's own steps.
    """

    _saved = {name: name for name in ("count", "head", "scaler", "randomness", "settings")}
    _saved |= {"loss": "loss", "solver": "solver", "recent_rows": "recent"}

    def __init__(
        self,
        head: Head,
        runs: int,
        streams: Streams,
        members: int = MEMBERS,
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
        self.user_units = noise_std is not None or head.traits.has_prior
        self.constants = AS_GIVEN if self.user_units else constants
        family = likelihoods.find_family(likelihood)
        self.solver = build_solver(solver, self._default_solver(family, optimizer is not None))
        if optimizer is not None:
            self.solver.stepping.use_optimizer(optimizer)
        name = str(dtype or self.solver.dtype).removeprefix("torch.")
        self.dtype = _DTYPES[_checks.choice("dtype", name, _DTYPES)]
        least = 1 if networks is None else _checks.whole("networks", networks)
        self.members = _checks.whole("members", members)
        if self.members < least:
            raise ValueError(f"networks must be at most members, {members}, not {networks}")

        self.head.setup(runs, self.members, streams.open("head"), self.dtype, self.user_units)
        self.networks = self._networks(networks)
        _memory.require("this model", runs * self._bytes_without_rows(), self.device)
        self.likelihood = self._likelihood(family, noise_std, draws)
        self.randomness = self._randomness(draws, streams)
        self.scaler = Scaler(self.head, self.dtype)
        if not self.user_units:
            self.scaler = FollowingScaler(self.head, self.dtype, runs, self.device, not family)
        parts = self.head, self.likelihood, self.randomness, self.scaler
        self.loss = Loss(*parts, 1 - forgetting, self.constants)
        self.settings = finding.first_settings(self.loss)
        self.loss.apply(self.settings)
        self.solver.start(self.loss, streams.open("replay"))

        self.refits = self.solver.refits_per_doubling()
        self.count, self.recent = 0, Buffer(limit=8)
        self.takes_arrays = self._takes_arrays() and not family
        """Whether `outputs`, and `learn` for one row, also take NumPy arrays, which are quicker."""

    def restored(self) -> None:
        self.solver.read_settings(self.settings)

    def embed(self, x: Tensor) -> Tensor:
        """Encodes, scales and embeds the rows of a query, for the head's `forward`.

        Args:
            x: (runs, rows, features).

        Returns:
            (runs, rows, width).
        """
        return self.scaler.embed(self.scaler.encode(x))

    def embed_played(self, x: Tensor) -> Tensor:
        """Embeds rows as they are for learning, which clips outliers that `embed` would keep.

        Args:
            x: (runs, rows, features).

        Returns:
            (runs, rows, width).
        """
        return self.scaler.embed_played(self.scaler.encode(x))

    def outputs(self, x: Tensor, member: Tensor | None = None) -> Tensor:
        """Evaluates the members, in the head's own units.

        Args:
            x: (runs, rows, features).
            member: (runs,): the only one of each run's members to evaluate.

        Returns:
            (runs, members, rows, outputs), which `to_reward` turns into expected rewards.
        """
        if x.shape[1] > _AT_ONCE:
            parts = torch.as_tensor(x).split(_AT_ONCE, 1)
            return torch.cat([self.outputs(part, member) for part in parts], 2)
        return self.solver.outputs(self.embed(x), member)

    def forecast(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Finds an exact last layer's mean output, and its deviation apart from the other arms'.

        The deviation is the posterior's where that is cheap, since that of a few members is rough.

        Args:
            x: (runs, rows, features).

        Returns:
            Two (runs, rows, outputs) tensors, in the head's own units.
        """
        solver: Any = self.solver
        draws, outputs = self.randomness.draws, solver.outputs(x := self.embed(x))
        mean, is_posterior = outputs.mean(1), draws.prior_scale == draws.perturbation_scale == 1
        if is_posterior and solver.recursion.root.shape[1:].numel() <= _CHEAP:
            return mean, solver.own_variance(x) ** 0.5
        deviations = outputs - mean[:, None]
        return mean, ((deviations - deviations.mean(3)[..., None]) ** 2).mean(1) ** 0.5

    def to_reward(self, outputs: Tensor) -> Tensor:
        """Converts the head's outputs to expected rewards, in the user's units.

        Args:
            outputs: (runs, ...).

        Returns:
            A float64 tensor of the same shape.
        """
        flat = cast(outputs, torch.float64).reshape(self.runs, 1, -1)
        return self.scaler.to_reward(self.likelihood.mean(flat)).reshape(outputs.shape)

    def learn(
        self,
        x: Tensor,
        arm: Tensor,
        reward: Tensor,
        noise: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> None:
        """Takes in rows, oldest first, with the refits and the steps that they would get singly.

        The exception is a large batch, which takes fewer refits and fewer, larger steps.

        Args:
            x: (runs, rows, features).
            arm: (runs, rows): the output that was played.
            reward: (runs, rows).
            noise: (runs, rows, members) perturbations in units of σ. By default they are drawn.
            weight: (runs, rows): how many rows each counts as, if the solver `weighs_rows`.
        """
        batch = self._batch(x, arm, reward, noise, weight)
        rows = batch[0].shape[1]
        due = self._refits_in(rows, self.refits) if self.refits else []
        # Only an exact layer's refits cost much, and a gradient solver needs them all to keep up.
        if due and rows >= schedule.LARGE_BATCH and self.solver.is_exact:
            is_plain = type(self.solver) is ClosedForm and self.loss.retention == 1
            due = (
                schedule.sparse_refits(self.count, rows) if is_plain else self._few_refits(due[-1])
            )
        if weight is None:  # The usual case, in which each call's overhead counts.
            return self._take(batch, due)
        with self._settling(batch):
            self._take(batch, due)

    def fit(
        self,
        x: Tensor,
        arm: Tensor,
        reward: Tensor,
        noise: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> None:
        """Learns a whole log as `learn` does, but with as much training as the rows can use.

        Args:
            x: (runs, rows, features).
            arm: (runs, rows): the output that was played.
            reward: (runs, rows).
            noise: (runs, rows, members) perturbations in units of σ. By default they are drawn.
            weight: (runs, rows): how many rows each counts as, if the solver `weighs_rows`.
        """
        if not x.shape[1]:
            return
        if self._may_rearrange:
            order = _shuffled(x, arm, reward, weight)
            x, arm = x.take_along_dim(order[..., None], 1), arm.gather(1, order)
            reward = reward.gather(1, order)
            weight = None if weight is None else weight.gather(1, order)
        batch = self._batch(x, arm, reward, noise, weight)
        rows, due, passes = batch[0].shape[1], [], 0
        if not self.user_units:  # The noise is measured on rows that the members have not yet seen.
            due = self._few_refits(self.count + rows)
            passes = max(1, _FITTED_ROWS // rows)
        with self._settling(batch):
            self._take(batch, due, passes)
            self.solver.converge()

    def refit(self) -> None:
        """Estimates the settings again, unless they were given, and updates the members to suit."""
        with _locks.released():
            settings = finding.find_settings(self.solver.evidence(), self.settings)
        self.solver.apply(settings)
        self.settings = settings._replace(solution=None)

    def add_arms(self, count: int) -> None:
        """Appends arms, which start at the prior.

        Args:
            count: how many to add.
        """
        if self.head.arms is None or not self.head.per_arm:
            raise ValueError("to gain arms, a head needs arms and a linear last layer")
        self.loss.add_arms(count)
        self.solver.add_arms()
        self.settings = finding.with_arms(self.settings, self.loss, count)
        self.solver.read_settings(self.settings)

    def can_free_arms(self) -> bool:
        """Returns whether `keep_arms` is safe. A user's own class may rely on an arm's index."""
        parts = [self.solver, self.solver.stepping, head := self.head]
        while head := getattr(head, "inner", None):  # type: ignore[assignment]
            parts.append(head)
        is_built_in = all(type(part).__module__.startswith("ensemble_torch.") for part in parts)
        # Where there is a projection, the arms' outputs are among the other arms' features.
        has_names = getattr(self.solver, "names", True)
        return is_built_in and bool(self.head.per_arm and has_names)

    def keep_arms(self, kept: Tensor) -> None:
        """Frees the weights and the rows of all the other arms, in a model with one run.

        Args:
            kept: the arms' indices in rising order. They are then numbered from 0.
        """
        self.loss.keep_arms(kept)
        self.solver.keep_arms(kept)
        self.recent.rows = of_arms(self.recent.rows, kept)
        self.settings = finding.of_arms(self.settings, self.loss, kept)
        self.solver.read_settings(self.settings)

    @property
    def noise_std(self) -> Any:
        """The rewards' noise as given or as measured: a number, or (runs, 1). Clicks have 1."""
        history, std = self.settings.history, self.settings.noise_std
        return history.noise_std if history and isinstance(std, Tensor) else std

    def noise_level(self, arm: Tensor) -> Tensor:
        """Returns the σ by which these arms' perturbations are multiplied, in reward units.

        Args:
            arm: (runs, rows) indices.

        Returns:
            (runs, rows), in float64.
        """
        level = torch.ones(arm.shape, dtype=torch.float64, device=self.device).unsqueeze(1)
        return (level * self.likelihood.std_of(arm) * self.scaler.size).squeeze(1)

    def diagnostics(self) -> dict[str, Tensor]:
        """Measures the loss and the settings, for charts.

        Returns:
            (runs,) tensors by name: the data term on the latest rows, the anchor term for each row
            seen, and the main settings that were found. Before any rows there are none.
        """
        figures, has_hidden_units = {}, bool(getattr(self.solver, "hidden_width", 0))
        if self.recent.count:
            rows = self.scaler.rows(*self.recent.rows)
            outputs = played(self.solver.outputs(rows.x), rows.arm)
            anchor = self.loss.anchor(self.solver.weights, self.solver.current_anchors())
            losses = self.likelihood.loss(outputs, rows._replace(weight=None)).mean(1)
            weight = torch.ones_like(losses) if rows.weight is None else rows.weight
            figures["data_loss"] = (weight * losses).sum(1) / weight.sum(1)
            figures["anchor_loss"] = anchor.mean(1) / self.count
        return figures | (finding.figures(self.settings, has_hidden_units) if self.count else {})

    @property
    def _may_rearrange(self) -> bool:
        """Whether no row's age matters, nor its own perturbation, which a refit draws again."""
        return not self.user_units and self.loss.retention == 1

    def _batch(
        self, x: Tensor, arm: Tensor, reward: Tensor, noise: Tensor | None, weight: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Returns the encoded rows, their arms, rewards and perturbations, and any weights."""
        batch = self.scaler.encode(x), arm, cast(reward, torch.float64)
        if weight is not None and self._may_rearrange:
            # The noise is measured between refits, of which a few heavy rows would give too few.
            parts = min(math.ceil(weight.max()), _PARTS, (_YOUNG - self.count) // x.shape[1])
            if parts > 1:
                *batch, weight = join([(*batch, weight / parts)] * parts)  # type: ignore[assignment]
                noise = None
        noise = self.randomness.noise(batch[0].shape[1]) if noise is None else noise
        return (*batch, noise) if weight is None else (*batch, noise, weight)

    def _take(self, batch: tuple[Tensor, ...], due: list[int], passes: int = 1) -> None:
        """Learns a `_batch`, and refits whenever the count of rows reaches one in `due`.

        `passes` multiplies the training. At 0, the rows are added without any.
        """
        start, total = self.count, batch[0].shape[1]
        if not total:
            return
        for stop in due if start + total in due else [*due, start + total]:
            part = slice(self.count - start, stop - start)
            piece = batch if stop - self.count == total else tuple(a[:, part] for a in batch)
            rows = self.scaler.rows(*piece)
            self.solver.learn(rows, passes) if passes else self.solver.add(rows)
            self.solver.note_unseen(rows)
            self.recent.append(piece)
            self.count = stop
            if stop in due:
                self.refit()

    @contextmanager
    def _settling(self, batch: tuple[Tensor, ...]) -> Iterator[None]:
        """Wraps the learning of a `_batch`. After heavy rows, it refits until the mean rests.

        Laplace's approximation holds only near the mean at which it was taken. The schedule counts
        rows, so it would not take it again soon enough.
        """
        x, arm, _, _, *weights = batch
        is_expanded = self.likelihood.family and self.solver.is_exact
        if not (is_expanded and weights and (weights[0] > 1).any()):
            yield
            return
        heaviest = weights[0].amax(0).argsort(descending=True)[: schedule.LARGE_BATCH]
        x, arm = x[:, heaviest], arm[:, heaviest]

        def parameter() -> Tensor:
            mean = played(self.solver.outputs(self.scaler.embed_played(x)), arm).mean(1)
            return self.likelihood.base + self.likelihood.gain * mean[:, None]

        before = parameter()
        yield
        for _ in range(_MOST_SETTLING):
            if ((after := parameter()) - before).abs().max() < _SETTLED:
                break
            # A refit needs a new row, and one without weight tells it nothing.
            row = self.scaler.rows(*(part[:, :1] for part in batch))
            self.solver.note_unseen(row._replace(weight=torch.zeros_like(row.reward)))
            self.refit()
            before = after

    def _few_refits(self, last: int) -> list[int]:
        """Returns a thinner schedule of refits for a batch, which ends with one at `last` rows."""
        refits = min(self.refits, schedule.REFITS_IN_A_BATCH)
        return [*self._refits_in(last - 1 - self.count, refits), last]

    def _refits_in(self, rows: int, refits: int) -> list[int]:
        shortest = self.solver.shortest_refit_gap()
        return schedule.refits_in(self.count, rows, refits, self.loss.retention, shortest)

    # The constructor's choices.

    def _default_solver(self, family: likelihoods.Family | None, has_optimizer: bool) -> str:
        default = self.head.default_solver()
        if (has_optimizer and self.head.linear) or (family and not likelihoods.is_curved(family)):
            return "adam"
        if family and not (family.link or self._ends_linearly()):
            return "adam"  # The user's function expects the module's output, and not a layer on it.
        if default == "closed-form":  # Only the Gaussian has one. The others need their rows again.
            return "last-layer" if family else default
        return "adam" if self.user_units else default

    def _ends_linearly(self) -> bool:
        """Returns whether the output is known to be a linear layer's, which has no bounds."""
        head = self.head
        return head.linear or bool(head.per_arm and head.default_solver() == "last-layer")

    def _networks(self, wanted: int | None) -> int:
        if not self.solver.is_exact:
            if wanted not in (None, self.members):
                raise ValueError('only the "last-layer" solver lets members share networks')
            return self.members
        own_hidden = self.head.priors().keys() - {*self.head.per_arm, *self.head.shared}
        return 1 if self.head.linear or not own_hidden else wanted or min(NETWORKS, self.members)

    def _likelihood(
        self, family: likelihoods.Family | None, noise_std: float | None, draws: Draws
    ) -> likelihoods.Likelihood:
        if family and (noise_std is not None or draws.perturbation is not gaussian):
            raise ValueError("only the Gaussian likelihood has noise_std and a perturbation law")
        if family:
            is_widened = family.link or self.solver.is_exact or self._ends_linearly()
            gain = self.constants.log_gain if is_widened else 1.0
            return likelihoods.Weighted(family, gain, draws.perturbation_scale)
        kind = likelihoods.Reweighted if draws.weigh_rows else None
        if noise_std is not None:
            return (kind or likelihoods.KnownNoise)(_checks.positive("noise_std", noise_std))
        if self.head.traits.has_prior:
            raise ValueError(
                "prior_mean and prior_cov are in your units, so they need noise_std too; "
                "or leave all three out, and the agent finds the scale itself"
            )
        each_arm = torch.ones(self.runs, self.head.outputs, dtype=self.dtype, device=self.device)
        return (kind or likelihoods.SquaredError)(self.constants.first_noise * each_arm)

    def _randomness(self, draws: Draws, streams: Streams) -> Randomness:
        is_exact, family = self.solver.is_exact, self.likelihood.family
        if family:  # The likelihood turns unit draws into weights, and applies their scale.
            draws = replace(draws, perturbation_scale=1.0)
        if draws.prior_scale is None:
            draws = replace(draws, prior_scale=float(not (self.head.linear or is_exact)))
        groups = 0 if self.user_units else self.networks if is_exact else int(not family)
        return Randomness(draws, self.runs, self.members, self.networks, groups, streams)

    def _takes_arrays(self) -> bool:
        kinds = {type(self.head), type(self.solver), type(self.solver.stepping)}
        is_plain = self.solver.is_exact and kinds <= _TAKE_ARRAYS
        forgets_each_row = self.loss.retention < 1 and not self.refits
        return is_plain and not forgets_each_row and self.runs == 1 and self.device.type == "cpu"

    def _bytes_without_rows(self) -> int:
        """Estimates the memory for one run's members and covariances, with room to work on them."""
        shapes = {name: prior.mean.shape for name, prior in self.head.priors().items()}
        counts = {n: self.members if n in self.head.per_arm else self.networks for n in shapes}
        weights = sum(counts[name] * shape.numel() for name, shape in shapes.items())
        width = sum(shapes[name][1:].numel() for name in self.head.per_arm if name in shapes)
        if self.head.traits.is_users_network and self.constants.adds_features:
            width = min(width, 256)
        copies = 10 if self.solver.refreshes or any(self.constants.refits) else 4
        covariances = self.solver.is_exact * self.networks * self.head.outputs * width**2
        return 8 * (10 * weights + copies * covariances)


def _shuffled(x: Tensor, *columns: Tensor | None) -> Tensor:
    """Returns a (runs, rows) order that looks random, and is the same however the rows came."""
    key = row_keys(torch.cat([x, *(part.unsqueeze(2) for part in columns if part is not None)], 2))
    # Sorting puts equal rows together, and their places part them again.
    return key.argsort(1)[:, mixed(torch.arange(x.shape[1], device=x.device)).argsort()]
