"""A head as the reference sees it: outputs = features · θ + offsets, with θ in one vector."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from ensemble_torch._arrays import Array
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads import Weights
from ensemble_torch.heads.base import pick
from ensemble_torch.model.model import Model
from ensemble_torch.model.solvers.layers import readout_prior
from ensemble_torch.solvers import LastLayer
from ensemble_torch.streams import Stream

_TRIAL_ROWS = 16


class LinearForm(ABC):
    """For a model of one run. `cov` is the (size, size) covariance of θ's prior."""

    cov: Array
    networks = 1
    """Member m has the features of network m % networks."""
    moves = False
    """Whether a row's features change as the agent learns."""

    @abstractmethod
    def design(self, x: Tensor, weights: Weights) -> tuple[Array, Array]:
        """(networks, rows, outputs, size) features, and (members, rows, outputs) offsets."""

    @abstractmethod
    def thetas(self, weights: Weights) -> Array:
        """(members, size)"""

    @abstractmethod
    def with_thetas(self, weights: Weights, thetas: Tensor) -> Weights:
        """`weights`, with (1, members, size) `thetas` put in."""


def linear_form(model: Model, random: Stream) -> LinearForm:
    if isinstance(model.solver, LastLayer):
        return Readouts(model, model.solver.layers.names, moves=True)
    # A head that claims to be linear is held to that claim, and not to its own forward pass.
    return Readouts(model, ("weight",)) if model.head.linear else Jacobian(model, random)


class Readouts(LinearForm):
    """θ is the last layer's weights `names`, arm after arm. An arm's features fill its block."""

    def __init__(self, model: Model, names: tuple[str, ...], moves: bool = False) -> None:
        self.model, self.names, self.blocks = model, names, np.eye(model.head.outputs)
        self.moves, self.networks = moves, model.networks if moves else 1
        root = readout_prior(model.loss, names).root().cpu().numpy()
        self.cov = np.kron(self.blocks, root @ root.T)

    def design(self, x: Tensor, weights: Weights) -> tuple[Array, Array]:
        if self.moves:  # Each network is evaluated alone, as a member of its own.
            alone = (
                pick(weights, torch.tensor([n], device=x.device)) for n in range(self.networks)
            )
            x = torch.cat([self.model.head.last_hidden(own, x)[:, 0] for own in alone])
        features = np.kron(self.blocks[None, None], x[:, :, None].cpu().numpy())
        return features, np.zeros((self.model.members, *features.shape[1:3]))

    def thetas(self, weights: Weights) -> Array:
        shape = self.model.members, len(self.blocks), -1
        parts = [weights[name][0].reshape(shape) for name in self.names]
        return torch.cat(parts, 2).flatten(1).cpu().numpy()

    def with_thetas(self, weights: Weights, thetas: Tensor) -> Weights:
        sizes = [weights[name][0, 0, 0].numel() for name in self.names]
        parts = thetas.unflatten(2, (len(self.blocks), -1)).split(sizes, 3)
        named = zip(self.names, parts, strict=True)
        return weights | {name: part.reshape(weights[name].shape) for name, part in named}


class Jacobian(LinearForm):
    """θ is all the weights, and the features are the outputs' derivatives in them.

    A frozen weight has no derivative, so the reference leaves it at its anchor, and what it adds
    to the outputs is part of its member's offset.
    """

    def __init__(self, model: Model, random: Stream) -> None:
        self.loss = model.loss
        trial = model.acting.embed(random.normal(1, _TRIAL_ROWS, model.head.features))
        if not self._is_linear(trial, random):
            raise ValueError(
                f"this {type(model.head).__name__} is not linear in weights that each member has "
                "to itself, so the paper's update does not apply to it; for a network that ends "
                'in a linear layer, verify that layer with solver="last-layer"'
            )
        self.cov = torch.block_diag(*map(_covariance, self.loss.priors.values())).cpu().numpy()

    def design(self, x: Tensor, weights: Weights) -> tuple[Array, Array]:
        anchors = self.loss.flatten(self.loss.anchors).requires_grad_()
        with torch.enable_grad():
            outputs = self.loss.head.forward(self.loss.unflatten(anchors), x)[0]
            first = outputs[0].flatten()
            each = torch.eye(len(first)).to(first)
            (slopes,) = torch.autograd.grad(first, anchors, each, is_grads_batched=True)
        features = slopes[:, 0, 0].unflatten(0, outputs.shape[1:])
        offsets = outputs - torch.einsum("ros,ms->mro", features, anchors[0])
        return features[None].cpu().numpy(), offsets.detach().cpu().numpy()

    def thetas(self, weights: Weights) -> Array:
        return self.loss.flatten(weights)[0].cpu().numpy()

    def with_thetas(self, weights: Weights, thetas: Tensor) -> Weights:
        return self.loss.unflatten(thetas)

    def _is_linear(self, x: Tensor, random: Stream) -> bool:
        """Whether the features predict every member's outputs at other draws of its weights."""
        loss = self.loss
        leaves = {name: anchor.detach().requires_grad_() for name, anchor in loss.anchors.items()}
        with torch.enable_grad():
            total = loss.head.forward(leaves, x).sum()
            slopes = torch.autograd.grad(total, [*leaves.values()], allow_unused=True)
        trained = [name for name, slope in zip(leaves, slopes, strict=True) if slope is not None]
        moved = loss.anchors | {
            name: loss.priors[name].draw(3 * random.normal(*leaves[name].shape)) for name in trained
        }
        features, offsets = self.design(x, loss.anchors)
        expected = np.einsum("ros,ms->mro", features[0], self.thetas(moved)) + offsets
        outputs = loss.head.forward(moved, x)[0].detach().cpu().numpy()
        fits = np.abs(outputs - expected).max() <= 1e-9 * np.abs(outputs).max()
        return fits and set(trained).isdisjoint(loss.head.shared)


def _covariance(prior: Gaussian) -> Tensor:
    """(size, size), over a weight's flattened entries."""
    size = prior.mean.numel()
    units = torch.eye(size).to(prior.mean).view(size, *prior.mean.shape)
    root = (prior.draw(units) - prior.mean).reshape(size, size)
    return root.T @ root
