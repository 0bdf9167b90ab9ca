"""The paper's exact update, on features that a network learns."""

import copy
import math

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.data import Rows
from ensemble_torch.heads import Weights
from ensemble_torch.heads.base import pick
from ensemble_torch.heads.linear import linear_outputs
from ensemble_torch.model.likelihoods import SquaredError
from ensemble_torch.model.loss import widen
from ensemble_torch.model.noise import FIRST_LEVEL, MeasuredNoise, Noise
from ensemble_torch.solvers.base import Solver
from ensemble_torch.solvers.gradient import Adam
from ensemble_torch.solvers.iterative import ReplaySolver
from ensemble_torch.solvers.prior_choice import network_share
from ensemble_torch.solvers.readout import Readout, make_readout
from ensemble_torch.solvers.sums import cross_products

MOST_INPUTS = 33
"""More inputs than this reach the readout through a random projection of this width."""
_PULL = 0.15  # The anchor term's weight in the network's loss, as a share of the measured one.
_CHUNK = 2**20  # Numbers in the features that a refit holds at once.


class LastLayer(Solver):
    """Members share the hidden layers, and each has a readout that minimises its loss exactly.

    One unperturbed `network` is trained by Adam, with the settings given here. The readouts use a
    snapshot of its last hidden layer, and are solved again on a new snapshot `refreshes` times for
    each doubling of the data. Where the noise is measured they also see the inputs themselves.
    """

    dtype = torch.float32
    _saved = {
        "network_loss": "network_loss",
        "network": "network",
        "network_noise": "network_std",
        "hidden_layers": "snapshot",
        "projection": "projection",
        "readout": "readout",
    }
    _exact_readout = True
    snapshot: Weights

    def __init__(
        self,
        learning_rate: float = 0.02,
        batch_size: int = 128,
        steps: int = 1,
        interval: int = 4,
        decay: bool = True,
        autograd: bool = False,
        capacity: int = 100_000,
        refreshes: int = 8,
    ) -> None:
        settings = learning_rate, batch_size, steps, interval, decay, autograd
        self.network: ReplaySolver = Adam(*settings, capacity=capacity)
        self._refreshes = _checks.whole("refreshes", refreshes)

    def setup(self) -> None:
        loss, head = self.loss, self.loss.head
        self.names = tuple(name for name in head.per_arm if name in loss.priors)
        if not self.names or not loss.likelihood.squared_error:
            raise ValueError(
                'the "last-layer" solver needs a head that ends in a linear layer, and the '
                'Gaussian likelihood; use "adam"'
            )
        self.hidden = [name for name in loss.priors if name not in self.names]
        loss.anchors |= {name: loss.first_draw[name] for name in self.hidden}
        self._start_network()
        self._take_snapshot()
        row = torch.zeros(loss.runs, 1, head.features, dtype=torch.float64, device=loss.device)
        row = head.embed(head.encode(row).to(loss.dtype))
        head.last_hidden(self.snapshot, row)  # A head with no such layer says so now.
        inputs = row.shape[2] if self.hidden and loss.noise.measured and head.standardize else 0
        self.inputs, self.projection = min(inputs, MOST_INPUTS), None
        if inputs > MOST_INPUTS:
            projection = self.random.normal(loss.runs, inputs, MOST_INPUTS) / math.sqrt(inputs)
            self.projection = projection.to(loss.dtype)
        self.readout = self._new_readout()

    @property
    def weights(self) -> Weights:
        """The head's own weights. Those on the inputs themselves have no place among them."""
        readout = self.readout.as_weights(self.readout.solutions)
        return {name: readout.get(name, shared) for name, shared in self.snapshot.items()}

    def features(self, x: Tensor) -> Tensor:
        """(runs, rows, width): what the readouts multiply, for embedded rows."""
        hidden = self.loss.head.last_hidden(self.snapshot, x)[:, 0]
        if not self.inputs:
            return hidden
        return torch.cat([hidden, x if self.projection is None else x @ self.projection], 2)

    def add(self, rows: Rows) -> None:
        self.network.add(self._to_store(rows))
        self.readout.add(rows._replace(x=self.features(rows.x)))

    def clear(self) -> None:
        self.network.clear()
        self.readout = self._new_readout()

    def converge(self) -> None:
        # With measured noise the priors were weighed on this network, so it must not move on.
        if self.hidden and not self.loss.noise.measured:
            self.network.converge()
            self._follow_refit()

    def grow(self) -> None:
        self.network_loss.anchors = widen(self.network_loss.anchors, self.loss.first_draw)
        self.network_loss.restored()
        self.network.grow()
        self.snapshot = widen(self.snapshot, self.network.weights)
        learned, self.readout = self.readout, self._new_readout()
        self.readout.take_over(learned)

    def bytes_per_run(self, steps: int) -> int:
        _, outputs, width, _ = self.readout.root.shape
        rows = min(steps, 256)
        return self.network.bytes_per_run(steps) + 8 * width * (12 * outputs * width + 6 * rows)

    @property
    def network_std(self) -> Tensor | float:
        return self.network_loss.noise.std

    @network_std.setter
    def network_std(self, std: Tensor | float) -> None:
        self.network_loss.noise.std = std

    def _start_network(self) -> None:
        """Its loss is the members', for one member with no perturbations."""
        self.network_loss = loss = copy.copy(self.loss)
        loss.members, loss.anchors = 1, self.loss.first_draw
        loss.noise = Noise(FIRST_LEVEL if loss.noise.measured else loss.noise.std)
        loss.likelihood = SquaredError(loss.units, loss.noise, perturbed=False)
        self.network.start(loss, self.random)

    def _new_readout(self) -> Readout:
        return make_readout(self.loss, self.names, bool(self.hidden), self.inputs)

    def _take_snapshot(self) -> None:
        self.snapshot = {name: weight.clone() for name, weight in self.network.weights.items()}

    def _to_store(self, rows: Rows) -> Rows:
        """Perturbations that will be drawn afresh need not be kept."""
        return rows._replace(noise=rows.noise[..., :0]) if self.loss.noise.measured else rows

    def _learn_rows(self, rows: Rows) -> None:
        before = self.network.replay.count
        self.add(rows)
        if self.hidden:
            self.network._catch_up(before)

    def _rehearse(self, rows: int, share: float) -> None:
        if self.hidden:
            self.network._rehearse(rows, share)

    def _member_outputs(self, x: Tensor, member: Tensor | None = None) -> Tensor:
        (solutions,) = pick({"readout": self.readout.solutions}, member).values()
        return linear_outputs(solutions, self.features(x).double())

    def _unseen_errors(self, rows: Rows) -> Tensor:
        return self.readout.unseen_errors(rows._replace(x=self.features(rows.x)))

    def _weigh_priors(self, fading: float) -> None:
        self.readout.weigh_priors(fading)

    def _replace_rows(self, rows: Rows) -> None:
        self.network._replace_rows(self._to_store(rows))

    def _follow_refit(self) -> None:
        loss, replay, noise = self.loss, self.network.replay, self.loss.noise
        if isinstance(noise, MeasuredNoise):
            std = torch.minimum(noise.pooled, noise.units.seen.deviation()) / noise.units.scale
            self.network_std = torch.where(std > 0, math.sqrt(_PULL) * std, FIRST_LEVEL).to(
                loss.dtype
            )
        self._take_snapshot()
        size = max(256, _CHUNK // (loss.runs * self.readout.root.shape[2]))
        products = self._products(replay.span(0, size))
        for start in range(size, replay.stored, size):
            products += self._products(replay.span(start, start + size))
        self.readout.solve(products, repeats=replay.seen / replay.stored)

    def _products(self, rows: Rows) -> Tensor:
        rows, loss = rows._replace(x=self.features(rows.x)), self.loss
        return cross_products(rows, loss.units, loss.head.outputs, not loss.noise.measured)

    def _own_figures(self) -> dict[str, Tensor]:
        choice = self.readout.choice
        return {"network_share": network_share(choice)} if choice and self.hidden else {}
