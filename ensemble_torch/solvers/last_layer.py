"""The paper's exact update, on features that networks learn."""

import copy

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch._arrays import append_one, library, like
from ensemble_torch.data import Rows
from ensemble_torch.heads import Weights, played
from ensemble_torch.model.likelihoods import CrossEntropy
from ensemble_torch.model.loss import widen
from ensemble_torch.solvers.base import CAPACITY
from ensemble_torch.solvers.exact import ExactSolver, cross_products, readout_names, readout_prior
from ensemble_torch.solvers.gradient import Adam
from ensemble_torch.solvers.iterative import ReplaySolver
from ensemble_torch.solvers.recursions import Potter
from ensemble_torch.tuning.posterior import inverse_root
from ensemble_torch.tuning.priors import main_directions

_CHUNK = 2**20  # Numbers in the features that a refit holds at once.
_SETTLED = 6  # Newton steps after which the mode is near, and none needs a bound.
_SAMPLE = 2048  # Rows from which the inputs' main directions are found.


class LastLayer(ExactSolver):
    """Each member has an exact last layer, on the hidden layers of one of the agent's networks.

    The networks are trained by Adam, with the settings given here, each on the anchor and the
    perturbations of its first member. The last layers use a `snapshot` of them, and are solved
    again on a new one `refreshes` times for each doubling of the data. Where the settings are
    found, they also see the inputs themselves, or their main `directions`. For clicks they
    minimise the loss's quadratic expansion around the members' mean.
    """

    dtype = torch.float32
    _saved = {
        "network_loss": "network_loss",
        "network_likelihood": "network_likelihood",
        "network": "network",
        "hidden_layers": "snapshot",
        "directions": "directions",
    }
    snapshot: Weights

    def __init__(
        self,
        learning_rate: float = 0.02,
        batch_size: int = 128,
        steps: int = 1,
        interval: int = 4,
        decay: bool = True,
        autograd: bool = False,
        capacity: int = CAPACITY,
        refreshes: int = 4,
    ) -> None:
        settings = learning_rate, batch_size, steps, interval, decay, autograd
        self.network: ReplaySolver = Adam(*settings, capacity=capacity)
        self.refreshes = _checks.whole("refreshes", refreshes)

    def setup(self) -> None:
        loss, head = self.loss, self.loss.head
        takes_clicks = isinstance(loss.likelihood, CrossEntropy)
        if not readout_names(loss) or not (loss.likelihood.squared_error or takes_clicks):
            raise ValueError(
                'the "last-layer" solver needs a head that ends in a linear layer, and perturbed '
                'targets; use "adam"'
            )
        super().setup()
        self.hidden = [name for name in loss.priors if name not in self.names]
        self.hidden_width = self.own_width * bool(self.hidden)
        self.steps_to_minimum = 2 if self.clicks else 1
        self.network_loss = copy.copy(loss)
        self.network_loss.likelihood = self.network_likelihood = copy.copy(loss.likelihood)
        self.network_loss.members = self.networks
        self.network_loss.anchors = self.network_loss.prior_draws = self._network_anchors()
        self.network.start(self.network_loss, self.random)
        self._take_snapshot()

        row = torch.zeros(loss.runs, 1, head.features, dtype=torch.float64, device=loss.device)
        row = loss.scaler.embed(loss.scaler.encode(row))
        self.sees_inputs = bool(loss.tuning and self.hidden and head.standardize)
        self.directions = self._random_directions(row.shape[2])
        self.start_at_prior(self.features(row).shape[2])

    @property
    def weights(self) -> Weights:
        return self.snapshot | super().weights

    @property
    def anchors(self) -> Weights:
        return super().anchors | {name: self.network_loss.anchors[name] for name in self.hidden}

    def features(self, x: Tensor) -> Tensor:
        arrays, hidden = library(x), self.loss.head.last_hidden(self.snapshot, x)
        if self.sees_inputs:
            inputs = x if self.directions is None else x @ like(self.directions, x)
            inputs = append_one(inputs)[:, None]
            inputs = arrays.broadcast_to(inputs, (*hidden.shape[:3], inputs.shape[3]))
            hidden = arrays.concatenate([hidden, inputs], 3)
        elif self.needs_constant:
            hidden = append_one(hidden)
        return hidden.reshape(-1, *hidden.shape[2:])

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
        if new is not None and self.sees_inputs:
            if (start := self._random_directions(new.x.shape[2])) is not None:
                start = main_directions(self.network.replay.sample(_SAMPLE).x, start)
            self.directions = start
        for step in range(0 if self.loss.tuning else self.steps_to_minimum):
            self._solve(*self.sums(step))

    def converge(self) -> None:
        # A refit has just weighed the priors on these features, so they must not move on.
        if self.loss.tuning:
            return
        if self.hidden:
            self.network.converge()
        for _ in range(3 if self.clicks else 1):
            self.refit(None)

    def sums(self, step: int) -> tuple[Tensor, float]:
        loss, replay, products = self.loss, self.network.replay, torch.zeros(())
        size = max(256, _CHUNK // self.recursion.state[:, 0, :, 0].numel())
        for start in range(0, replay.stored, size):
            rows, output = replay.span(start, start + size), None
            if self.clicks and self.hidden and not step:  # The old members suit the old features.
                output = played(self.network.outputs(rows.x), rows.arm)
            rows = self.design(rows, output, bounded=step < _SETTLED)
            products = products + cross_products(rows, loss.head.outputs, not loss.tuning)
        repeats = replay.seen / replay.stored
        return repeats * products, repeats

    def grow(self) -> None:
        self.network_loss.anchors = widen(self.network_loss.anchors, self._network_anchors())
        self.network_loss.restored()
        self.network.grow()
        self.snapshot = widen(self.snapshot, self.network.weights)
        super().grow()

    def bytes_per_run(self, steps: int) -> int:
        features = 48 * self.networks * self.recursion.state.shape[2] * min(steps, 256)
        return super().bytes_per_run(steps) + self.network.bytes_per_run(steps) + features

    def _solve(self, sums: Tensor, repeats: float) -> None:
        """θₘ = (ΦᵀΦ + Λ)⁻¹ (Λθ₀ₘ + Φᵀy + σ Φᵀwₘ), where Λ = σ² Σ₀⁻¹ and wₘ is unit noise."""
        std, width = self.loss.likelihood.std, sums.shape[2] - 1
        ridge = std**2 * torch.cholesky_inverse(readout_prior(self.loss, self.names).root())
        gram, pull, noise = sums[..., :width, :].tensor_split([width, width + 1], 3)
        root = inverse_root(gram + ridge)
        members = root @ (root.mT @ (ridge @ self._given_anchors(width) + pull + std * noise))
        self.recursion = Potter(std * root, members)

    def _network_anchors(self) -> Weights:
        loss = self.loss
        if not loss.tuning or loss.randomness.draws.given_anchors is not None:
            return loss.prior_draws
        share = loss.tuning.network_start
        return {n: prior.mean.lerp(loss.prior_draws[n], share) for n, prior in loss.priors.items()}

    def _random_directions(self, width: int) -> Tensor | None:
        """None where the inputs are few enough to be seen whole."""
        loss = self.loss
        if not (self.sees_inputs and loss.tuning and width > loss.tuning.most_inputs):
            return None
        draws = self.random.normal(loss.runs, width, loss.tuning.most_inputs)
        return (draws / width**0.5).to(loss.dtype)

    def _take_snapshot(self) -> None:
        self.snapshot = {n: weight.clone() for n, weight in self.network.weights.items()}

    def _to_store(self, rows: Rows) -> Rows:
        """Perturbations that will be drawn afresh need not be kept."""
        return rows._replace(noise=rows.noise[..., : self.networks]) if self.loss.tuning else rows
