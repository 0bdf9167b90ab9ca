"""Calls a user's factory several times, for an agent's networks or an `Ensemble`'s members."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils._pytree import tree_leaves, tree_map_only

from ensemble_torch.nn.global_random import seeded
from ensemble_torch.nn.modes import without_folding
from ensemble_torch.nn.prior import Prior, find_priors
from ensemble_torch.nn.replica import (
    Attributes,
    Replica,
    Tensors,
    dense_buffers,
    holds_data,
    hooks,
    is_record,
    own_attributes,
)

FEWEST_BUILDS = 8  # To measure an initialisation's spread, however few the members are.
_POWER_ITERATIONS = 15  # As many as torch's spectral norm takes when it is built.


class Builds(NamedTuple):
    """The tensors that several calls of one factory have drawn. Each call's module is a *build*."""

    module: nn.Module
    """The first build."""
    tensors: Tensors
    """Each trained weight and each buffer, as (builds, *shape)."""
    common: set[str]
    """The names of the tensors, frozen ones included, in which all the builds agree."""


class Members(NamedTuple):
    """An `Ensemble`'s members before any training, with their priors."""

    module: nn.Module
    """The factory's module, with a first axis of members on its trained weights and its buffers."""
    attributes: list[Attributes]
    """For each member, its values of the plain attributes in which the builds differ."""
    priors: dict[str, Prior]
    """Each trained weight's prior, by its name."""


def build(factory: Any, other_forms: str = "") -> nn.Module:
    """Returns a new module from the factory, ready to be stacked. Call it under `seeded`."""
    return without_folding(_call(factory, other_forms))


def require_independent_builds(factory: Any, other_forms: str = "") -> None:
    """Refuses a factory whose every call edits a module of the user's. Call it under `seeded`."""
    first = _call(factory, other_forms)
    before, _alive = _state(first), [*first.parameters(), *first.buffers()]  # Ids are reused.
    _call(factory, other_forms)
    if edited := dict(before.items() ^ _state(first).items()):
        raise ValueError(
            f"each call of the factory changes {min(edited)!r} in a module that was built outside "
            "it. Build that module again, and have the factory work on a copy, as in "
            "lambda: get_peft_model(copy.deepcopy(base), config)"
        )


def _call(factory: Any, other_forms: str) -> nn.Module:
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


def build_many(factory: Callable[[], nn.Module], seeds: Sequence[int]) -> Builds:
    """Builds a module from each seed. Only two of them are ever in memory whole."""
    kept: list[Tensors] = []
    varying: set[str] = set()
    for seed in seeds:
        with seeded(seed):
            module = build(factory)
        tensors = dict(module.named_parameters()) | dense_buffers(module)
        if not kept:
            first, firsts = module, tensors
        if _structure(module) != _structure(first):
            raise ValueError("the factory must return the same layers and shapes every time")
        same = {n for n, own in tensors.items() if own is firsts[n] or own.equal(firsts[n])}
        varying |= tensors.keys() - same
        kept.append({n: (firsts if n in same else tensors)[n].detach() for n in own_names(module)})
    stacked = {
        name: torch.stack([own[name] for own in kept])
        if name in varying
        else tensor.expand(len(kept), *tensor.shape)
        for name, tensor in kept[0].items()
    }
    return Builds(first, stacked, firsts.keys() - varying)


def own_names(module: nn.Module) -> list[str]:
    """Returns the names of the tensors that members do not share: trained weights and buffers."""
    trained = [name for name, weight in module.named_parameters() if weight.requires_grad]
    return [*trained, *dense_buffers(module)]


def build_members(
    factory: Callable[[], nn.Module], members: int, prior_std: float | None, seed: int
) -> Members:
    """Makes each member from one call of the factory, and starts it where its prior says.

    The factory's own modules are left as they were, since it may have used one of the user's.
    """
    count, attributes, last_seeds = max(members, FEWEST_BUILDS), [], set()
    seeds = np.random.SeedSequence(seed, spawn_key=(0,)).generate_state(count + 1).tolist()

    def noted() -> nn.Module:
        attributes.append(_plain_data(module := build(factory)))
        last_seeds.add(torch.initial_seed())
        return module

    with seeded(0):  # If the factory starts CUDA, only later builds can be seeded.
        require_independent_builds(factory)
        _require_usable(build(factory))
    first, draws, common = build_many(noted, seeds[1:])
    weights = dict(first.named_parameters())
    if redrawn := weights.keys() - draws.keys() - common:
        _warn(
            f"the factory draws the frozen parameter {min(redrawn)!r} anew each time, but all "
            "members share the first draw; to give each its own, as in a prior network, make it a "
            "buffer, and to share it, build that layer outside the factory"
        )
    if last_seeds.isdisjoint(seeds) and common >= draws.keys():
        _warn("the factory seeds torch, so all members have one anchor; give Ensemble the seed")
    with seeded(seeds[0]):
        trained = {name: draws.pop(name) for name in weights if name in draws}
        priors = find_priors(first, trained, members, prior_std)
        stacks = {name: draw[:members].clone() for name, draw in draws.items()}
        stacks |= {name: prior.start for name, prior in priors.items()}
        for member in range(members if prior_std else 0):
            settle(Replica(first, {n: s[member] for n, s in stacks.items()}, {}).module)
    for name, weight in weights.items():
        values = stacks[name] if name in stacks else weight.detach().clone()
        stacks[name] = nn.Parameter(values, weight.requires_grad)
    for name, buffer in first.named_buffers():
        stacks.setdefault(name, buffer.clone())
    return Members(Replica(first, stacks, {}).module, _differing(attributes)[:members], priors)


def _differing(attributes: list[Attributes]) -> list[Attributes]:
    """Returns each build's attributes, without those in which all the builds agree."""
    keys = [
        key
        for key, value in attributes[0].items()
        if not all(_are_equal(value, own.get(key)) for own in attributes)
    ]
    return [{key: own.get(key) for key in keys} for own in attributes]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)  # The line that built the ensemble.


def _require_usable(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise ValueError(f"layer {name!r} is TorchScript; use the module before scripting")
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if is_lazy(tensor):
            raise ValueError(f"{name!r} has no shape yet; call the module once in the factory")
    if not any(weight.requires_grad for weight in module.parameters()):
        raise ValueError("the factory's module has no weights to train")


def _structure(module: nn.Module) -> list[Any]:
    tensors = (*module.named_parameters(), *module.named_buffers())
    layers = [(name, type(layer).__name__) for name, layer in module.named_modules()]
    return [*layers, *((name, tensor.shape, tensor.requires_grad) for name, tensor in tensors)]


def _state(module: nn.Module) -> dict[str, tuple[Any, ...]]:
    """Returns what changes if one of a module's tensors is replaced, frozen or drawn again."""

    def sample(tensor: Tensor) -> str:  # As text, a NaN equals itself.
        has_values = tensor.layout is torch.strided and not (tensor.is_meta or is_lazy(tensor))
        return repr(tensor.flatten()[:: tensor.numel() // 16 + 1].tolist()) if has_values else ""

    tensors = *module.named_parameters(), *module.named_buffers()
    return {name: (id(own), own.requires_grad, sample(own)) for name, own in tensors}


def _plain_data(module: nn.Module) -> Attributes:
    """Returns the attributes that hold only numbers, texts, arrays and unregistered tensors.

    They may be nested to any depth.
    """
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
    """Returns whether two nested structures of plain data hold equal values."""
    ones, others = _leaves(one), _leaves(other)
    return len(ones) == len(others) and all(
        torch.equal(a, b) if type(a) is type(b) is Tensor else a is b or np.array_equal(a, b)
        for a, b in zip(ones, others, strict=True)
    )


def _leaves(nest: Any) -> list[Any]:
    parts = (_leaves(vars(leaf)) if is_record(leaf) else [leaf] for leaf in tree_leaves(nest))
    return [leaf for part in parts for leaf in part]


@torch.no_grad()
def settle(module: nn.Module) -> None:
    """Lets a parametrisation's buffers, such as a spectral norm's, catch up with the weights."""
    for layer, _ in itertools.product(module.train().modules(), range(_POWER_ITERATIONS)):
        if isinstance(layer, nn.utils.parametrize.ParametrizationList):
            layer()
        for hook in hooks(layer):
            if isinstance(hook, SpectralNorm):  # The older form, which starts from random vectors.
                hook.compute_weight(layer, do_power_iteration=True)
