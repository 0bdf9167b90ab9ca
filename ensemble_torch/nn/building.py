"""Builds members from a user's factory, and finds their prior."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ensemble_torch.nn.calls import dense_buffers
from ensemble_torch.nn.global_random import seeded
from ensemble_torch.nn.prior import Prior, find_priors
from ensemble_torch.nn.replica import (
    Attributes,
    Replica,
    Tensors,
    holds_data,
    is_record,
    own_attributes,
)

_FEWEST_BUILDS = 8  # To measure an initialisation's spread, however few the members are.
POWER_ITERATIONS = 15  # As many as torch's spectral norm takes when it is built.


class Members(NamedTuple):
    module: nn.Module
    """The factory's module, with a first axis of members on its trained weights and its buffers."""
    attributes: list[Attributes]
    """For each member, its values of the plain attributes in which the builds differ."""
    priors: dict[str, Prior]
    """Of each trained weight."""


def build(factory: Any, other_forms: str = "") -> nn.Module:
    """A new module. Call it under `seeded`."""
    wanted = (
        "a factory is a function of no arguments that returns a new torch.nn.Module, such as "
        f"lambda: nn.Linear(4, 2){other_forms}"
    )
    try:
        module = None if isinstance(factory, nn.Module) or not callable(factory) else factory()
    except TypeError as error:
        raise ValueError(f"{wanted}; but {error}") from error
    if not isinstance(module, nn.Module):
        raise ValueError(f"{wanted}; not {factory!r}")
    return module


def build_members(
    factory: Callable[[], nn.Module], members: int, prior_std: float | None, seed: int
) -> Members:
    """Each member is one build, with the weights at which its prior says that it starts.

    The factory's own modules are left as they were, since it may have used one of the user's.
    """
    count = max(members, _FEWEST_BUILDS)
    seeds = np.random.SeedSequence(seed, spawn_key=(0,)).generate_state(count + 1).tolist()
    with seeded(0):  # If the factory starts CUDA, only later builds can be seeded.
        _require_usable(build(factory))
    first, builds, attributes = _build_all(factory, seeds[1:])
    draws = {name: torch.stack([own.pop(name) for own in builds]) for name in list(builds[0])}
    trained = [name for name, weight in first.named_parameters() if weight.requires_grad]
    with seeded(seeds[0]):
        priors = find_priors(first, {name: draws.pop(name) for name in trained}, members, prior_std)
        stacks = {name: draw[:members].clone() for name, draw in draws.items()}
        stacks |= {name: prior.start for name, prior in priors.items()}
        for member in range(members if prior_std else 0):
            _settle(Replica(first, {n: s[member] for n, s in stacks.items()}, {}).module)
    for name, weight in first.named_parameters():
        values = stacks[name] if name in stacks else weight.detach().clone()
        stacks[name] = nn.Parameter(values, weight.requires_grad)
    for name, buffer in first.named_buffers():
        stacks.setdefault(name, buffer.clone())
    return Members(Replica(first, stacks, {}).module, attributes[:members], priors)


def _build_all(
    factory: Callable[[], nn.Module], seeds: list[int]
) -> tuple[nn.Module, list[Tensors], list[Attributes]]:
    """The first build, and what each has of its own. Only two are ever in memory whole."""
    builds, attributes, redrawn = [], [], set()
    for index, seed in enumerate(seeds):
        with seeded(seed):
            module = build(factory)
            seeds_itself = torch.initial_seed() != seed
        if not index:
            first = module
        if _structure(module) != _structure(first):
            raise ValueError("the factory must return the same layers and shapes every time")
        weights = dict(module.named_parameters())
        frozen = {name for name, weight in weights.items() if not weight.requires_grad}
        redrawn |= {n for n in frozen if not torch.equal(weights[n], first.get_parameter(n))}
        tensors = weights | dense_buffers(module)
        builds.append({n: tensor.detach() for n, tensor in tensors.items() if n not in frozen})
        attributes.append(_plain_data(module))
    if redrawn:
        _warn(
            f"the factory draws the frozen parameter {min(redrawn)!r} anew each time, but all "
            "members share the first draw; to give each its own, as in a prior network, make it a "
            "buffer, and to share it, build that layer outside the factory"
        )
    if seeds_itself and _are_equal(builds[0], builds[1]):
        _warn("the factory seeds torch, so all members have one anchor; give Ensemble the seed")
    differing = [
        key
        for key, value in attributes[0].items()
        if not all(_are_equal(value, own.get(key)) for own in attributes)
    ]
    return first, builds, [{key: own.get(key) for key in differing} for own in attributes]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=6)  # The line that built the ensemble.


def _require_usable(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise ValueError(f"layer {name!r} is TorchScript; use the module before scripting")
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name!r} has no shape yet; call the module once in the factory")
    if not any(weight.requires_grad for weight in module.parameters()):
        raise ValueError("the factory's module has no weights to train")


def _structure(module: nn.Module) -> list[Any]:
    tensors = (*module.named_parameters(), *module.named_buffers())
    layers = [(name, type(layer).__name__) for name, layer in module.named_modules()]
    return [*layers, *((name, tensor.shape, tensor.requires_grad) for name, tensor in tensors)]


def _plain_data(module: nn.Module) -> Attributes:
    """Attributes that hold only numbers, texts, arrays and unregistered tensors, at any depth."""
    buffers = set(map(id, module.buffers()))

    def is_data(leaf: Any) -> bool:
        if type(leaf) is Tensor:
            return leaf.layout is torch.strided and id(leaf) not in buffers
        return holds_data(leaf)

    return {
        (path, name): tree_map_only(Tensor, Tensor.detach, value)
        for path, layer in module.named_modules()
        for name, value in own_attributes(layer).items()
        if all(map(is_data, tree_leaves(value)))
    }


def _are_equal(one: Any, other: Any) -> bool:
    """For nests of plain data."""
    ones, others = _leaves(one), _leaves(other)
    return len(ones) == len(others) and all(
        torch.equal(a, b) if type(a) is type(b) is Tensor else a is b or np.array_equal(a, b)
        for a, b in zip(ones, others, strict=True)
    )


def _leaves(nest: Any) -> list[Any]:
    parts = (_leaves(vars(leaf)) if is_record(leaf) else [leaf] for leaf in tree_leaves(nest))
    return [leaf for part in parts for leaf in part]


@torch.no_grad()
def _settle(module: nn.Module) -> None:
    """Lets a parametrisation's buffers, such as a spectral norm's, catch up with new weights."""
    for layer in module.train().modules():
        if isinstance(layer, nn.utils.parametrize.ParametrizationList):
            for _ in range(POWER_ITERATIONS):
                layer()
