"""The base of the solvers that keep each member's last layer at its exact minimum."""

from abc import abstractmethod
from math import inf
from typing import Any, Self

import torch
from torch import Tensor

from ensemble_torch.data import Rows
from ensemble_torch.heads.base import Weights
from ensemble_torch.model import finding
from ensemble_torch.model.settings import Found
from ensemble_torch.model.solvers.base import Solver
from ensemble_torch.model.solvers.expansion import Expansion
from ensemble_torch.model.solvers.layers import Layers, played_outputs
from ensemble_torch.model.solvers.recursions import Discounted
from ensemble_torch.model.tuning import schedule
from ensemble_torch.model.tuning.condensed import Block, Condensed, ForEachArm
from ensemble_torch.model.tuning.priors import Prior
from ensemble_torch.model.tuning.sandwich import Sandwich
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
    def condensed(self, expansion: Expansion, mean: Tensor | None = None) -> list[Block]:
        """Compresses all the rows that the solver has, for a refit.

        Args:
            expansion: the state of Newton's method, for a likelihood that is not Gaussian.
            mean: (stack, 1, outputs, width): the solution of its last step, if there was one.

        Returns:
            Blocks of arms, with each arm's features and targets.
        """

    @abstractmethod
    def condensed_errors(self, times_errors: ForEachArm) -> list[Block]:
        """Does `condensed`, after multiplying each row by its error with this function."""

    @property
    def widens(self) -> bool:
        """Whether a refit widens the members where rows are noisy, by `condensed_errors`."""
        return not self.loss.likelihood.family and self.loss.constants.chance_noise < inf

    def inflation(self) -> Tensor | None:
        """Returns the (stack, outputs) factor by which dropping rows has raised the variance."""
        return None

    def _solve_with(self, measured: finding.Measured) -> tuple[Found, Tensor]:
        """Finds the last layer's prior, and draws the members from its posterior."""
        loss, layers, hidden = self.loss, self.layers, self.hidden_width
        first, variance = slice(None, None, layers.networks), layers.stacked(measured.own)
        expansion, mean = Expansion(loss), None
        start = prior = measured.settings.prior
        for _ in expansion:
            start = Prior(*map(torch.where, [expansion.is_done] * 2, start, prior))
            data = Condensed.of(blocks := self.condensed(expansion, mean), variance.sqrt())
            prior, standouts, posterior = finding.find_posterior(
                data, start, measured, hidden, loss
            )
            mean = posterior.plain_mean().permute(0, 3, 1, 2)
        layers.start_at_posterior(posterior)
        layers.redraw(posterior, self._perturbations(blocks, mean, variance))
        self._former = {"mean": layers.mean()}
        if hidden:
            trials = data.select(first), prior, standouts, measured.pooled, loss.constants
            self._former["trials"] = finding.trial_means(*trials)
        return measured.settings._replace(prior=prior), posterior.parameters()[first]

    def _perturbations(self, blocks: list[Block], mean: Any, variance: Tensor) -> list[Tensor]:
        """Draws those of each block's condensed rows, and widens them for noisy or dropped rows.

        A row that stands for several has one perturbation for them all, since it tells no more
        than one row does.
        """
        noise = self.layers.unit_noise(blocks)
        if self.widens:
            sandwich = Sandwich(mean[:, 0], self.layers.recursion.root, variance)
            parts = zip(blocks, self.condensed_errors(sandwich.times_errors), noise, strict=True)
            noise = [sandwich.widened(*part, self.loss.constants.chance_noise) for part in parts]
        if (inflation := self.inflation()) is not None:
            for block, part in zip(blocks, noise, strict=True):
                part *= inflation[:, block.arms, None, None].sqrt()
        return noise

    def _weights_to_score(self) -> Weights:
        mean, trials = self.layers.mean(), len(self.loss.constants.hidden_variances)
        return {"mean": mean, "trials": mean[:: self.layers.networks].expand(-1, trials, -1, -1)}

    def _forecasts(self, rows: Rows) -> list[Tensor]:
        layers, count = self.layers, self.layers.networks
        phi = layers.features(rows.x)
        forecasts = [
            layers.played(mean, phi, rows.arm) for mean in (self._former["mean"], layers.mean())
        ]
        if "trials" in self._former:  # Only the first network has them.
            forecasts.append(played_outputs(self._former["trials"], phi[::count], rows.arm))
        return forecasts

    def _variance(self, rows: Rows) -> Tensor | None:
        return super()._variance(rows) if self.loss.likelihood.family else None
