"""Builds a model's parts from its arguments, and chooses those that were left out."""

import math
from dataclasses import replace
from typing import Any

import torch

from ensemble_torch import _checks, _kinds, _memory
from ensemble_torch.heads import BackboneHead, Head, MLPHead, ModuleHead
from ensemble_torch.heads.wrapper import Wrapper
from ensemble_torch.model import finding, likelihoods
from ensemble_torch.model.draws import Draws, Randomness, gaussian
from ensemble_torch.model.likelihoods import Family
from ensemble_torch.model.loss import Loss
from ensemble_torch.model.scaler import FollowingScaler, Scaler
from ensemble_torch.model.solvers.base import Solver
from ensemble_torch.model.solvers.gradient import GradientSolver
from ensemble_torch.model.solvers.kinds import build_solver
from ensemble_torch.model.tuning.constants import AS_GIVEN, Constants
from ensemble_torch.streams import Streams

MEMBERS, NETWORKS = 10, 5
_DTYPES = {"float32": torch.float32, "float64": torch.float64}


class InUserUnits(float):
    """A `noise_std` with which even a network keeps the user's units and its head's own prior.

    `verify` needs that, and so do agents that were saved before format 5.
    """


def build(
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
) -> tuple[Solver, Loss]:
    """Returns a started solver and its loss, which has the other parts.

    `EnsembleSampling` says more about the arguments that it shares.

    Args:
        head: the members' model class, which is then set up for this model alone.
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
    if _checks.number("forgetting", forgetting, 0, 1) == 1:
        raise ValueError("forgetting must be below 1: it is the share that each step forgets")
    is_given = noise_std is not None or head.traits.has_prior
    family = likelihoods.find_family(likelihood)
    solver = build_solver(solver, _default_solver(head, family, is_given, optimizer))
    has_prior = head.traits.has_prior or draws.given_anchors is not None
    is_paper = has_prior or isinstance(noise_std, InUserUnits)
    user_units = is_given and (is_paper or _counts_on_units(head) or _is_users_own(solver))
    noise_std = None if noise_std is None else _checks.positive("noise_std", noise_std)
    if is_given:
        constants = AS_GIVEN if user_units else replace(constants, chance_noise=math.inf)
    if optimizer is not None:
        solver.stepping.use_optimizer(optimizer)
    name = str(dtype or solver.dtype).removeprefix("torch.")
    dtype = _DTYPES[_checks.choice("dtype", name, _DTYPES)]
    members = _checks.whole("members", members)
    if networks is not None and members < _checks.whole("networks", networks):
        raise ValueError(f"networks must be at most members, {members}, not {networks}")

    head.setup(runs, members, streams.open("head"), dtype, user_units)
    networks = _networks(head, solver, members, networks)
    size = _bytes_without_rows(head, solver, members, networks, constants)
    _memory.require("this model", runs * size, streams.device)
    if family:
        if noise_std is not None or draws.perturbation is not gaussian:
            raise ValueError("only the Gaussian likelihood has noise_std and a perturbation law")
        gain = constants.log_gain if family.link or solver.is_exact or _ends_linearly(head) else 1.0
        likelihood = likelihoods.Weighted(family, gain, draws.perturbation_scale)
        draws = replace(draws, perturbation_scale=1.0)  # The likelihood applies that scale.
    else:
        ones = torch.ones(runs, head.outputs, dtype=dtype, device=streams.device)
        likelihood = _gaussian(
            head, noise_std if user_units else None, constants.first_noise * ones, draws
        )
        if not is_given and isinstance(solver, GradientSolver):
            likelihood.large_error = constants.large_error
    if draws.prior_scale is None:
        draws = replace(draws, prior_scale=float(not (head.linear or solver.is_exact)))
    groups = 0 if is_given else networks if solver.is_exact else int(not family)
    randomness = Randomness(draws, runs, members, networks, groups, streams)
    scaler = Scaler(head, dtype)
    if not user_units:
        scaler = FollowingScaler(head, dtype, runs, streams.device, not family)
    loss = Loss(head, likelihood, randomness, scaler, 1 - forgetting, constants, noise_std)
    loss.apply(finding.first_settings(loss))
    solver.start(loss, streams.open("replay"))
    return solver, loss


def _default_solver(head: Head, family: Family | None, is_given: bool, optimizer: Any) -> str:
    if (optimizer is not None and head.linear) or (family and not likelihoods.is_curved(family)):
        return "adam"
    if family and not (family.link or _ends_linearly(head)):
        return "adam"  # The user's function expects the module's output, and not a layer on it.
    if (default := head.default_solver()) == "closed-form":
        return "last-layer" if family else default  # Only the Gaussian has a closed form.
    return "adam" if is_given else default


def _counts_on_units(head: Head) -> bool:
    """Returns whether `noise_std` alone keeps this head in the user's units, with its own prior.

    Nobody chose the prior of a built-in network, so its scales are found. A linear head has the
    paper's N(0, I), and the user's own code may rely on its units.
    """
    kind = _kinds.acts_as(head)
    if kind and isinstance(head, Wrapper):
        is_network = isinstance(head, BackboneHead) and head.trained and _kinds.acts_as(head.inner)
        return not is_network and _counts_on_units(head.inner)
    return kind not in (MLPHead, ModuleHead) or head.linear or not head.standardize


def _is_users_own(solver: Solver) -> bool:
    """Returns whether the user's solver sees more than gradients, and so may rely on its units."""
    return not (isinstance(solver, GradientSolver) or _kinds.acts_as(solver))


def _ends_linearly(head: Head) -> bool:
    """Returns whether the output is known to be a linear layer's, which has no bounds."""
    return head.linear or bool(head.per_arm and head.default_solver() == "last-layer")


def _networks(head: Head, solver: Solver, members: int, wanted: int | None) -> int:
    if not solver.is_exact:
        if wanted not in (None, members):
            raise ValueError('only the "last-layer" solver lets members share networks')
        return members
    own_hidden = head.priors().keys() - {*head.per_arm, *head.shared}
    return 1 if head.linear or not own_hidden else wanted or min(NETWORKS, members)


def _gaussian(head: Head, noise_std: Any, first_std: Any, draws: Draws) -> likelihoods.Likelihood:
    kind = likelihoods.Reweighted if draws.weigh_rows else None
    if noise_std is not None:
        return (kind or likelihoods.KnownNoise)(noise_std)
    if head.traits.has_prior:
        raise ValueError(
            "prior_mean and prior_cov are in your units, so they need noise_std too; "
            "or leave all three out, and the agent finds the scale itself"
        )
    return (kind or likelihoods.SquaredError)(first_std)


def _bytes_without_rows(
    head: Head, solver: Solver, members: int, networks: int, constants: Constants
) -> int:
    """Estimates the memory for one run's members and covariances, with room to work on them."""
    shapes = {name: prior.mean.shape for name, prior in head.priors().items()}
    weights = sum((members if n in head.per_arm else networks) * shapes[n].numel() for n in shapes)
    width = sum(shapes[name][1:].numel() for name in head.per_arm if name in shapes)
    if head.traits.is_users_network and constants.adds_features:
        width = min(width, 256)
    copies = 10 if solver.refreshes or any(constants.refits) else 4
    return 8 * (10 * weights + copies * solver.is_exact * networks * head.outputs * width**2)
