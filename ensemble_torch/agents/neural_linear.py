"""Neural-linear Thompson sampling."""

from typing import Any

import torch
from torch import Tensor

from ensemble_torch import _checks
from ensemble_torch.agents.model_agent import PointEstimate, Sampler
from ensemble_torch.agents.rival import Rival, last_hidden, noise_of, output_prior
from ensemble_torch.data import Task
from ensemble_torch.solvers import ReplaySolver
from ensemble_torch.solvers.recursions import Potter
from ensemble_torch.streams import Stream, Streams


class NeuralLinear(Rival, Sampler):
    """Exact Thompson sampling on one network's last hidden layer (Riquelme et al., 2018).

    The posterior is that of a snapshot of the network. It is computed again from the stored rows,
    on a new snapshot, `refreshes` times for each doubling of the data, so that a step's average
    cost does not grow. `scale` multiplies the posterior's deviation.
    """

    model_class = PointEstimate

    def __init__(self, scale: float = 1.0, refreshes: int = 8, **settings: Any) -> None:
        super().__init__(**settings)
        self.scale = _checks.number("scale", scale, 0)
        self.refreshes = _checks.whole("refreshes", refreshes)

    def setup(self) -> None:
        super().setup()
        self.refuse_forgetting()
        if not isinstance(self.model.solver, ReplaySolver):
            raise ValueError('neural-linear needs a solver that stores rows, such as "adam"')
        self.prior = output_prior(self.model).to(self.device, torch.float64)
        self._take_snapshot()
        outputs, width = self.prior.mean.shape
        self._start_from(self.prior.mean.new_zeros(self.runs, outputs, width, width + 3))

    def learn(self, x: Tensor, action: Tensor, reward: Tensor) -> None:
        super().learn(x, action, reward)
        solver = self.model.solver
        assert isinstance(solver, ReplaySolver)
        if _is_due(self.model.count, self.refreshes):
            self._take_snapshot()
            rows = solver.replay.everything()
            sums = _sums(self._phi(rows.x), _targets(rows.reward), rows.arm, len(self.prior.mean))
            self._start_from(sums * (solver.replay.seen / solver.replay.stored))
        else:
            row, arm, recorded, _ = self.model.recent[-1]
            targets = _targets(recorded)
            self.posterior.update(self._phi(row), arm, targets, torch.zeros_like(targets))

    def bytes_per_run(self, task: Task, steps: int) -> int:
        width = output_prior(self.make_model(task, 1, Streams(0))).mean.shape[1]
        return super().bytes_per_run(task, steps) + 32 * width * (steps + (task.arms or 1) * width)

    def _sample(self, x: Tensor, random: Stream, draws: int) -> Tensor:
        phi, root = self._phi(self.model.embed(self.as_rows(x))), self.posterior.root
        spread = phi.unsqueeze(1) @ root
        if not self.task.candidates:  # Arms are independent, so each needs only one number.
            spread = torch.linalg.vector_norm(spread, dim=3, keepdim=True)
        unit = random.normal(*spread.shape[:2], spread.shape[3], draws).to(phi.dtype)
        deviation = (spread @ unit).flatten(1, 2).mT
        return self._mean(phi).unsqueeze(1) + self.scale * deviation

    def _mean(self, phi: Tensor) -> Tensor:
        """(runs, actions). Being linear in the targets, it follows the rewards' changing units."""
        fits = self.posterior.solutions.permute(0, 2, 3, 1)
        prior, reward, one = (phi.unsqueeze(1) @ fits).flatten(1, 2).unbind(2)
        target = noise_of(self.model).target
        return prior + target(reward) + target(torch.zeros_like(one)) * (one - 1)

    def _phi(self, x: Tensor) -> Tensor:
        return last_hidden(self.model, self.snapshot, x)

    def _take_snapshot(self) -> None:
        self.snapshot = {name: w.clone() for name, w in self.model.solver.weights.items()}

    def _start_from(self, sums: Tensor) -> None:
        """Sets the posterior from `_sums`: Σ = (Σ₀⁻¹ + ΦᵀΦ/σ²)⁻¹ and μ = Σ (Σ₀⁻¹μ₀ + Φᵀy/σ²)."""
        prior_precision = torch.cholesky_inverse(self.prior.root())
        gram, pull = (sums / noise_of(self.model).std ** 2).split([len(prior_precision), 3], 3)
        pull[..., 0] += self.prior.mean @ prior_precision
        factor = torch.linalg.cholesky(prior_precision + gram)
        identity = torch.eye(len(prior_precision), dtype=factor.dtype, device=self.device)
        root = torch.linalg.solve_triangular(factor.mT, identity, upper=True)
        fits, dtype = root @ (root.mT @ pull), self.model.dtype
        self.posterior = Potter(root.to(dtype), fits.to(dtype), noise_of(self.model).std)


def _is_due(count: int, refreshes: int) -> bool:
    """Every power of two is due, because that is when the inputs' scales are refitted."""
    power = 1 << (count.bit_length() - 1)
    return (count - power) % -(-power // refreshes) == 0


def _targets(reward: Tensor) -> Tensor:
    """(runs, rows, 3): what is fitted apart: 0 (for the prior's share), the reward, and 1."""
    return torch.stack([torch.zeros_like(reward), reward, torch.ones_like(reward)], 2)


def _sums(phi: Tensor, targets: Tensor, arm: Tensor, outputs: int) -> Tensor:
    """(runs, outputs, width, width + 3): Φᵀ[Φ | targets] over each output's rows, in float64."""
    table, run = torch.cat([phi, targets], 2), torch.arange(len(arm), device=arm.device)[:, None]
    sums = []
    for output in range(outputs):
        # Picking an output's rows first, rather than masking them all, is `outputs` times quicker.
        played = (arm == output).double()
        kept, row = played.topk(int(played.sum(1).max()), sorted=False)
        own = table[run, row] * kept.unsqueeze(2)
        sums.append(own[..., : phi.shape[2]].mT @ own)
    return torch.stack(sums, 1)
