"""The base of the solvers that keep each member's last layer at its exact minimum."""

from abc import abstractmethod
from typing import Self

from torch import Tensor

from ensemble_torch.data import Rows
from ensemble_torch.heads.base import Weights
from ensemble_torch.model import finding
from ensemble_torch.model.settings import Found
from ensemble_torch.model.solvers.base import Solver
from ensemble_torch.model.solvers.layers import Layers, played_outputs
from ensemble_torch.model.solvers.recursions import Discounted
from ensemble_torch.model.tuning import schedule
from ensemble_torch.model.tuning.condensed import Block, Condensed
from ensemble_torch.storage.state import replaced


class ExactSolver(Solver):
    """Keeps each member's last layer at the exact minimum of its loss.

    Between refits, its `layers` follow the paper's update. The solver keeps the rows, from which a
    refit makes new layers.
    """

    is_exact = weighs_rows = True
    _saved = {"members": "layers.recursion", "drawn": "layers.drawn"}
    _saved |= {"features": "layers.feature_map"}
    hidden_width = 0
    """How many of the features, at the start, are hidden units."""
    steps_to_minimum = 1
    """How many of Newton's steps a refit takes, each on newly `condensed` rows."""

    def setup(self) -> None:
        self.layers = Layers(self.loss, bool(self.refits_per_doubling()))

    def restored(self) -> None:
        if isinstance(old := self.layers.recursion, Discounted):  # The file has other anchors.
            old.anchor(old.prior[:, :1, :, : old.width], self.layers.given_anchors(old.width))

    @property
    def weights(self) -> Weights:
        return self.layers.weights

    def current_anchors(self) -> Weights:
        drawn = self.layers.drawn.anchors
        if not drawn.numel() or self.loss.randomness.draws.given_anchors is not None:
            return self.loss.anchors
        return self.loss.anchors | self.layers.as_weights(drawn.permute(0, 3, 1, 2))

    def outputs(self, x: Tensor, member: Tensor | None = None) -> Tensor:
        return self.layers.outputs(x, member)

    def frozen(self) -> Layers:
        return self.layers.frozen()

    def add(self, rows: Rows) -> None:
        self.layers.update(rows)

    def store(self, rows: Rows, passes: int = 1) -> None:
        """Does the part of `learn` that leaves the `layers` as they are."""

    def clear(self) -> None:
        self.setup()

    def bytes_per_run(self, steps: int) -> int:
        copies = 16 if self.refits_per_doubling() or self.loss.retention < 1 else 4
        return copies * self.layers.recursion.state.nbytes // self.loss.runs

    def shortest_refit_gap(self) -> int:
        return schedule.shortest_gap(self.loss.head.outputs)

    def successor(self) -> Self:
        loss = self.loss.copy()
        return replaced(self, loss=loss, layers=replaced(self.layers, loss=loss))

    @abstractmethod
    def condensed(self, step: int, mean: Tensor | None = None) -> list[Block]:
        """Compresses all the rows that the solver has, for a refit.

        Args:
            step: the number of this Newton step, from 0. A Gaussian likelihood needs only one.
            mean: (stack, 1, outputs, width): the weights at which to linearise any other.

        Returns:
            Blocks of arms, with each arm's features and targets.
        """

    def inflation(self) -> Tensor | None:
        """Returns the (stack, outputs) factor by which dropping rows has raised the variance."""
        return None

    def _solve_with(self, measured: finding.Measured) -> tuple[Found, Tensor]:
        """Finds the last layer's prior, and draws the members from its posterior."""
        loss, layers, hidden = self.loss, self.layers, self.hidden_width
        prior, mean, first = measured.settings.prior, None, slice(None, None, layers.networks)
        for step in range(steps := self.steps_to_minimum):
            data = Condensed.of(self.condensed(step, mean), layers.stacked(measured.own.sqrt()))
            prior, posterior = finding.find_posterior(data, prior, measured, hidden, loss)
            mean = posterior.plain_mean().permute(0, 3, 1, 2) if step + 1 < steps else None
        layers.redraw(posterior, self.inflation())
        self._former = {"mean": layers.mean()}
        if hidden:
            trials = data.select(first), prior, hidden, measured.pooled, loss.constants
            self._former["trials"] = finding.trial_means(*trials)
        return measured.settings._replace(prior=prior), posterior.parameters()[first]

    def _weights_to_score(self) -> Weights:
        mean, trials = self.layers.mean(), len(self.loss.constants.hidden_variances)
        return {"mean": mean, "trials": mean[:: self.layers.networks].expand(-1, trials, -1, -1)}

    def _forecasts(self, rows: Rows) -> list[Tensor]:
        layers = self.layers
        phi, arm, count = layers.features(rows.x), layers.stacked(rows.arm), layers.networks
        means = (played_outputs(mean, phi, arm) for mean in (self._former["mean"], layers.mean()))
        forecasts = [outputs.view(len(rows.x), count, -1) for outputs in means]
        if "trials" in self._former:  # Only the first network has them.
            forecasts.append(played_outputs(self._former["trials"], phi[::count], rows.arm))
        return forecasts

    def _variance(self, rows: Rows) -> Tensor | None:
        return super()._variance(rows) if self.loss.likelihood.family else None
