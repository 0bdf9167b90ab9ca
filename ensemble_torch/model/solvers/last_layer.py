"""The paper's exact update, on features that networks learn."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.data import Rows
from ensemble_torch.heads import Weights, played
from ensemble_torch.model.likelihoods import Weighted
from ensemble_torch.model.loss import widen
from ensemble_torch.model.solvers.base import CAPACITY
from ensemble_torch.model.solvers.exact import ExactSolver, as_table, readout_names, readout_prior
from ensemble_torch.model.solvers.gradient import Adam
from ensemble_torch.model.solvers.iterative import ReplaySolver
from ensemble_torch.model.solvers.recursions import Potter
from ensemble_torch.model.tuning.evidence import Block, condense, cross_products
from ensemble_torch.model.tuning.posterior import inverse_root
from ensemble_torch.model.tuning.priors import main_directions
from ensemble_torch.model.tuning.schedule import EXACT_REFITS

_RATE = 0.02
_CHUNK = 2**20  # Numbers in the features that a refit holds at once.
_DAMPING = 0.1  # What is left of it after each Newton step. It would make the members too narrow.
_SAMPLE = 2048  # Rows from which the inputs' main directions are found.
_WIDEST = 256  # Solving a last layer costs the cube of its width at each refit.
_PROJECTED = 128, 64  # What is left of more hidden units than that, and of a network's outputs.


class LastLayer(ExactSolver):
    """Each member has an exact last layer, on the hidden layers of one of the agent's networks.

    The networks are trained by Adam, with the settings given here, each on the anchor and the
    perturbations of its first member. The last layers use a `snapshot` of them, and are solved
    again on a new one `refreshes` times for each doubling of the data. Where the settings are
    found, they also see the inputs themselves, or their main directions. For a likelihood
    other than the Gaussian, they minimise the loss's quadratic expansion around their mean.
    """

    dtype = torch.float32
    _saved = {
        "network_loss": "network_loss",
        "network_likelihood": "network_likelihood",
        "network": "network",
        "hidden_layers": "snapshot",
    }

    def __init__(
        self,
        learning_rate: float | None = None,
        batch_size: int = 128,
        steps: int = 1,
        interval: int = 4,
        decay: bool = True,
        autograd: bool = False,
        capacity: int = CAPACITY,
        refreshes: int = EXACT_REFITS,
    ) -> None:
        settings = learning_rate, batch_size, steps, interval, decay, autograd
        network = Adam(*settings, capacity=capacity)
        network.learning_rate, network.finds_features = learning_rate or _RATE, True
        self.network: ReplaySolver = network
        self.refreshes = _checks.whole("refreshes", refreshes)

    def setup(self) -> None:
        loss, head = self.loss, self.loss.head
        is_open = bool(head._is_users_network and loss.tuning)
        is_solvable = loss.likelihood.squared_error or isinstance(loss.likelihood, Weighted)
        if not (readout_names(loss) or is_open) or not is_solvable:
            raise ValueError(
                'the "last-layer" solver needs a head that ends in a linear layer, and perturbed '
                'targets; use "adam"'
            )
        super().setup()
        self.steps_to_minimum = 2 if self.weighted else 1
        self.network_loss = copy.copy(loss)
        self.network_loss.likelihood = self.network_likelihood = copy.copy(loss.likelihood)
        self.network_loss.members = self.networks
        self.network_loss.anchors = self._network_anchors()
        self.network_loss.prior_draws = loss.prior_draws | self.network_loss.anchors
        self.network.start(self.network_loss, self.random)
        self._take_snapshot()

        row = loss.scaler.embed(loss.scaler.encode(head._any_row(loss.runs, loss.device)))
        features, inputs = self.feature_map, self.feature_map.inputs(row).shape[2]
        if is_open and not 0 < self.own_width <= _WIDEST + 1:
            features.projection = self._projection(features.with_outputs(self.snapshot, row))
            self.restored()
        features.sees_inputs = bool(loss.tuning and self.hidden and head.standardize)
        features.directions = self._random_directions(inputs)
        self.start_at_prior(self.features(row).shape[2])

    def restored(self) -> None:
        super().restored()
        self.hidden = [name for name in self.loss.priors if name not in self.names]
        projection = self.feature_map.projection
        self.hidden_width = self.own_width if projection is None else projection.shape[1]
        self.hidden_width *= bool(self.hidden)

    @property
    def weights(self) -> Weights:
        return self.snapshot | super().weights

    @property
    def anchors(self) -> Weights:
        return super().anchors | {name: self.network_loss.anchors[name] for name in self.hidden}

    def add(self, rows: Rows) -> None:
        self.network.add(self._to_store(rows))
        super().add(rows)

    def learn(self, rows: Rows, passes: int = 1) -> None:
        if not self.hidden:
            return self.add(rows)
        super().add(rows)
        self.network.learn(self._to_store(rows), passes)

    def refit(self, new: Rows | None) -> None:
        """Where the settings are found, the members are then drawn again with those."""
        self._take_snapshot()
        if new is not None and (features := self.feature_map).sees_inputs:
            if (start := self._random_directions(features.inputs(new.x).shape[2])) is not None:
                sample = features.inputs(self.network.replay.sample(_SAMPLE).x)
                start = main_directions(sample, start)
            features.directions = start
        for step in range(0 if self.loss.tuning else self.steps_to_minimum):
            self._solve(step)

    def converge(self) -> None:
        # A refit has just weighed the priors on these features, so they must not move on.
        if self.loss.tuning:
            return
        if self.hidden:
            self.network.converge()
        for _ in range(3 if self.weighted else 1):
            self.refit(None)

    def condensed(self, step: int) -> tuple[list[Block], float]:
        pieces = (
            (as_table(rows).mul_(self._repeats**0.5), rows.arm) for rows in self._stored(step)
        )
        return condense(pieces, self.loss.head.outputs), self._repeats

    def grow(self) -> None:
        self.network_loss.anchors = widen(self.network_loss.anchors, self._network_anchors())
        self.network_loss.restored()
        self.network.grow()
        self.snapshot = widen(self.snapshot, self.network.weights)
        super().grow()

    def bytes_per_run(self, steps: int) -> int:
        features = 48 * self.networks * self.recursion.state.shape[2] * min(steps, 256)
        return super().bytes_per_run(steps) + self.network.bytes_per_run(steps) + features

    @property
    def _repeats(self) -> float:
        return self.network.replay.seen / self.network.replay.stored

    def _stored(self, step: int) -> Iterator[Rows]:
        """The `design` of all the rows in replay, a chunk at a time, for this step of Newton's."""
        replay = self.network.replay
        size = max(256, _CHUNK // self.recursion.state[:, 0, :, 0].numel())
        for start in range(0, replay.stored, size):
            rows, output = replay.span(start, start + size), None
            if self.weighted and self.hidden and not step:  # The members suit the old features.
                output = played(self.network.outputs(rows.x), rows.arm)
            yield self.design(rows, output, damping=_DAMPING**step)

    def _solve(self, step: int) -> None:
        """θₘ = (ΦᵀΦ + Λ)⁻¹ (Λθ₀ₘ + Φᵀy + σ Φᵀwₘ), where Λ = σ² Σ₀⁻¹ and wₘ is unit noise."""
        std, (outputs, width) = self.loss.likelihood.std, self.recursion.state.shape[1:3]
        sums: Tensor = self._repeats * sum(  # type: ignore[assignment]
            cross_products(torch.cat([as_table(rows), rows.noise], 2), rows.arm, outputs, width)
            for rows in self._stored(step)
        )
        ridge = std**2 * torch.cholesky_inverse(readout_prior(self.loss, self.names).root())
        gram, pull, noise = sums.tensor_split([width, width + 1], 3)
        root = inverse_root(gram + ridge)
        members = root @ (root.mT @ (ridge @ self._given_anchors(width) + pull + std * noise))
        self.recursion = Potter(std * root, members)

    def _network_anchors(self) -> Weights:
        loss = self.loss
        has_buffers = len(loss.prior_draws) > len(loss.priors)  # They suit the weights as drawn.
        if not loss.tuning or has_buffers or loss.randomness.draws.given_anchors is not None:
            return {name: loss.prior_draws[name] for name in loss.priors}
        share = loss.tuning.network_start
        return {n: prior.mean.lerp(loss.prior_draws[n], share) for n, prior in loss.priors.items()}

    def _projection(self, both: Tensor) -> Tensor:
        """For these hidden units and outputs. The outputs keep all that a network has learned."""
        loss, blocks = self.loss, []
        widths = both.shape[3] - loss.head.outputs, loss.head.outputs
        for width, limit, kept in zip(widths, (_WIDEST, _PROJECTED[1]), _PROJECTED, strict=True):
            mixing = self.random.normal(width, kept) / width**0.5
            blocks.append(mixing if width > limit else torch.eye(width).to(mixing))
        return torch.block_diag(*blocks).to(loss.dtype)

    def _random_directions(self, width: int) -> Tensor | None:
        """None where the inputs are few enough to be seen whole."""
        loss = self.loss
        if not (self.feature_map.sees_inputs and loss.tuning):
            return None
        for_one_arm, least = loss.tuning.most_inputs
        if width <= (most := max(least, int(for_one_arm / loss.head.outputs**0.5))):
            return None
        draws = self.random.normal(loss.runs, width, most)
        return (draws / width**0.5).to(loss.dtype)

    def _take_snapshot(self) -> None:
        self.snapshot = {n: weight.clone() for n, weight in self.network.weights.items()}

    def _to_store(self, rows: Rows) -> Rows:
        """Perturbations that will be drawn afresh need not be kept."""
        return rows._replace(noise=rows.noise[..., : self.networks]) if self.loss.tuning else rows
