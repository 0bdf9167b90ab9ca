"""What the neural rivals of ensemble sampling have in common."""

import torch
from torch import Tensor

from ensemble_torch import _kinds
from ensemble_torch.agents.model_agent import ModelAgent
from ensemble_torch.data import Task
from ensemble_torch.ensemble import Ensemble
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads import Weights
from ensemble_torch.model.likelihoods import KnownNoise
from ensemble_torch.solvers import Solver
from ensemble_torch.streams import Streams


class Rival(ModelAgent):
    """An agent for Gaussian rewards. It defaults to Adam, and to the task's model or an MLP."""

    def make_model(self, task: Task, runs: int, streams: Streams) -> Ensemble:
        if self.likelihood != "gaussian":
            raise ValueError('this agent needs the Gaussian likelihood; "es" also takes clicks')
        if task.head is None and (self.head is None or isinstance(self.head, dict)):
            self.head = {"kind": "mlp"} | (self.head or {})
        if not isinstance(self.solver, Solver):
            kind, settings = _kinds.split({} if self.solver is None else self.solver)
            self.solver = {"kind": kind or "adam", **settings}
        return super().make_model(task, runs, streams)

    def refuse_forgetting(self) -> None:
        if self.forgetting:
            raise ValueError('this agent cannot forget; "es", "bootstrap" and "hypermodel" can')


def noise_of(model: Ensemble) -> KnownNoise:
    """The rewards' units, and their noise in the head's."""
    assert isinstance(model.likelihood, KnownNoise)
    return model.likelihood


def last_hidden(model: Ensemble, weights: Weights, x: Tensor) -> Tensor:
    """(runs, rows, width): φ(x) of a one-member model, for embedded rows."""
    return model.head.last_hidden(weights, x)[:, 0]


def output_prior(model: Ensemble) -> Gaussian:
    """The prior of the (outputs, width) weights that multiply φ(x)."""
    # A head with no such layer says so here, and not in the first step.
    row = torch.zeros(model.runs, 1, model.head.features, dtype=torch.float64, device=model.device)
    last_hidden(model, model.solver.weights, model.embed(row))
    parts = [model.loss.priors[name] for name in model.head.per_arm if name in model.loss.priors]
    means = [part.mean.reshape(model.head.outputs, -1) for part in parts]
    stds = [(part.std * torch.ones_like(part.mean))[0].reshape(-1) for part in parts]
    return Gaussian(torch.cat(means, 1), torch.cat(stds), parts[0].correlation_root)
