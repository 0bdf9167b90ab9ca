"""Members of any module, with their anchors and their perturbed-target loss."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

from ensemble_torch import _checks, _modes
from ensemble_torch.nn import anchors, checks, draws, evidence, version_1
from ensemble_torch.nn.buffers import Constant, Setting
from ensemble_torch.nn.building import build_members
from ensemble_torch.nn.joining import own_part
from ensemble_torch.nn.replica import Tensors
from ensemble_torch.nn.stack import Stack

NLL = Callable[[Any, Any], Tensor]
"""Maps one member's output and the targets to each row's negative log likelihood, (batch,)."""


class Step(NamedTuple):
    """What `Ensemble.listeners` are told about one call of `Ensemble.loss`."""

    data_loss: Tensor
    anchor_loss: Tensor
    outputs: Any
    noise_std: float | None
    """The noise's deviation, or None if the loss was given an `nll`."""
    prior_stds: list[float]
    """Each trained weight's prior deviation."""
    size: int
    """The number of rows in the batch."""


class Ensemble(Stack):
    """Holds `members` modules from `factory`, each anchored to its own draw from the prior.

    Call it as you would call the module, and minimise `loss` with any optimiser. What it finds from
    the data changes only in training mode, and is part of its `state_dict`. With both `noise_std`
    and `prior_std`, it is exactly the method of Lu and Van Roy (2017).

    Args:
        factory: builds one new module. All the members share the weights that it freezes.
        members: how many there are.
        noise_std: the deviation of the targets' noise. None measures it.
        prior_std: the deviation of every weight's prior. None starts from the module's
        initialisation, and finds the width from the evidence.
        seed: fixes the members, their anchors and their perturbations.
    """

    _spreads: Tensor
    """(weights,): each trained weight's initial prior deviation."""
    _growths: Tensor
    """(weights,): each one's `Prior.growth`, or 0 if its anchors never change."""
    _scales: Tensor
    """(weights,): the factor by which each one's anchors have changed so far."""

    @_modes.ordinary()
    def __init__(
        self,
        factory: Callable[[], nn.Module],
        members: int = 10,
        noise_std: float | None = None,
        prior_std: float | None = None,
        seed: int = 0,
    ) -> None:
        members, seed = _checks.whole("members", members), _checks.whole("seed", seed, 0)
        noise_std, prior_std = _optional("noise_std", noise_std), _optional("prior_std", prior_std)
        module, attributes, priors = build_members(factory, members, prior_std, seed)
        super().__init__(module, priors, attributes, {})
        self._anchors = anchors.holder({name: prior.anchors for name, prior in priors.items()})
        device = next(iter(priors.values())).start.device
        spreads = torch.tensor([prior.std for prior in priors.values()], device=device)
        self.register_buffer("_spreads", spreads)
        # One member has no spread to widen, and no way to tell how wide it should be.
        growths = [prior.growth * (prior.is_centred and members > 1) for prior in priors.values()]
        self.register_buffer("_growths", torch.tensor(growths, device=device))
        self.register_buffer("_scales", torch.ones_like(spreads))
        self._keys = Constant(draws.member_keys(seed, members)).to(device)
        self._noise_std = Setting(noise_std).to(device)
        self._prior_std = Setting(prior_std).to(device)
        self._evidence = evidence.Evidence().to(device)
        self._size = sum(prior.start[0].numel() for prior in priors.values())
        """The number of trained parameters in one member."""
        self.listeners: list[Callable[[Step], None]] = []
        """Functions that are called with a `Step` after each call of `loss`."""
        self._replicas: Any = None
        """The process group, if DistributedDataParallel made the latest training call."""
        self.register_load_state_dict_post_hook(partial(_tie_again, _ties(self.module)))

    @property
    def noise_std(self) -> float:
        """The deviation of the targets' noise, as it was given or as measured so far."""
        return self._noise_std.number or self._evidence.estimates.noise_std

    @property
    def prior_std(self) -> float | None:
        """The deviation of every weight's prior, if one was given."""
        return self._prior_std.number

    @property
    def given(self) -> dict[str, float | None]:
        """The `noise_std` and the `prior_std` as given. None stands for one that it finds."""
        return {"noise_std": self._noise_std.number, "prior_std": self.prior_std}

    @property
    def steps(self) -> int:
        """The number of calls of `loss` in training mode."""
        return int(self._evidence.steps)

    @property
    def anchors(self) -> Tensors:
        """Each trained weight's (members, ...) anchors, by its name in the factory's module."""
        return dict(self._anchors.named_buffers())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls every member with these arguments.

        Args:
            *args: the module's positional arguments. All the members get the same.
            **kwargs: its keyword arguments.

        Returns:
            What the module returns, with a first axis of members on each tensor. A value that
            cannot be stacked, such as a distribution, comes as a list with an entry for each
            member.
        """
        wrapper = DistributedDataParallel._get_active_ddp_module()
        if self.training and torch.is_grad_enabled():
            self._replicas = _process_group(wrapper)
        outputs = super().forward(*args, **kwargs)
        if wrapper is not None and wrapper.find_unused_parameters and torch.is_grad_enabled():
            # It would take a weight that no output uses for one with no gradient, but the anchor
            # term gives one to all.
            zero = sum(w.flatten()[:0].sum().real for w in self._weights().values())
            return tree_map_only(Tensor, lambda t: t + zero if t.requires_grad else t, outputs)
        return outputs

    def perturbations(self, ids: Any, outputs: int | None = None) -> Tensor:
        """Returns the noise that each member adds to the targets of these rows.

        Args:
            ids: (batch,): each row's own integer key, as given to `loss`.
            outputs: the number of targets in a row, if there are several.

        Returns:
            (members, batch), or (members, batch, outputs) if `outputs` is given. They are in the
            targets' units, at the present `noise_std`.
        """
        width = 1 if outputs is None else _checks.whole("outputs", outputs)
        weight = next(iter(self._weights().values()))
        noise = draws.normal(self._keys.value, _row_ids(ids), width)
        noise = _placed(self.noise_std * noise, weight)
        return noise.squeeze(2) if outputs is None else noise

    @torch._disable_dynamo  # The estimates are Python numbers, which would recompile it every step.
    def loss(
        self, outputs: Any, targets: Any, ids: Any, rows: int, nll: NLL | None = None
    ) -> Tensor:
        """Estimates the members' summed loss for each row, Σₘ Lₘ / rows, from a minibatch.

        Lₘ(θ) = Σₛ (yₛ + wₛₘ − f_θ(xₛ))² / σ² + (θ − θ₀ₘ)ᵀ Σ₀⁻¹ (θ − θ₀ₘ). While σ is measured, the
        result is multiplied by σ², so that it is in the targets' squared units. In training mode,
        the call also updates the estimates of the noise and the prior, unless they were given.

        Args:
            outputs: (members, batch, ...): what the ensemble returned for the batch.
            targets: (batch, ...), in the shape of one member's outputs.
            ids: (batch,): each row's own integer key, which fixes its perturbations.
            rows: the size of the whole data set.
            nll: maps one member's output and the targets to each row's negative log likelihood. A
                row's term is then 2 · nll, times a fixed Exp(1) weight for each member.

        Returns:
            A scalar tensor to call `backward` on.
        """
        ids, rows = _row_ids(ids), _checks.whole("rows", checks.plain(rows))
        if not len(ids):
            raise ValueError("ids must name at least one row")
        known_noise, noise_std = self._noise_std.number, self.noise_std
        if nll is None:
            data_term, batch = self._squared_errors(outputs, targets, ids, noise_std)
        else:
            data_term, batch = self._weighted_nlls(outputs, targets, ids, nll)
        variance = noise_std**2 if nll is None else 1.0
        # Dividing by a σ that falls would raise the learning rate without limit.
        unit = 1.0 if known_noise else variance
        if self.training:
            self._rescale_anchors()
        anchor_term, moved = self._anchor_term()
        data_loss = data_term * (unit / variance / len(ids))
        anchor_loss = anchor_term * (unit / rows)
        if self.training:
            self._weigh_evidence(batch, moved, rows, known_noise)
        for listener in self.listeners:
            found = None if nll else self.noise_std, self._prior_stds(), len(ids)
            listener(Step(data_loss.detach(), anchor_loss.detach(), outputs, *found))
        return data_loss + anchor_loss

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *(f"{n}={v}" for n, v in self.given.items())])

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the listeners and the process group when the ensemble is copied.

        A copy must not write into the original's charts, or wait for its replicas.
        """
        return super().__getstate__() | {"listeners": [], "_replicas": None}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        given = {"_noise_std": self._noise_std, "_prior_std": self._prior_std}
        if version_1.upgrade(state, prefix, _evidence=evidence.Evidence(), **given):
            state[f"{prefix}_growths"] = self._growths.sign()  # Its anchors had none ahead of them.
            state[f"{prefix}_scales"] = torch.ones_like(self._scales)
        super()._load_from_state_dict(state, prefix, *others)

    def _squared_errors(
        self, outputs: Any, targets: Any, ids: Tensor, noise_std: float
    ) -> tuple[Tensor, evidence.Batch]:
        """Returns Σ (y + w − f)² over the members and the rows, and the batch's statistics."""
        if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
            raise ValueError("without nll, outputs must be one tensor of floating-point numbers")
        if outputs.shape[:2] != (self.members, len(ids)):
            raise ValueError(
                f"outputs must begin with the axes (members, number of ids) = "
                f"{(self.members, len(ids))}, but have the shape {tuple(outputs.shape)}"
            )
        targets = checks.real("targets", targets, outputs.device, checks.precision(outputs))
        targets = checks.shaped("targets", targets, outputs.shape[1:], "of one member's outputs")
        noise = draws.normal(self._keys.value, ids, targets.numel() // len(ids))
        noise = _placed(noise.mul_(noise_std), targets).view(outputs.shape)
        outputs, perturbed = outputs.to(targets.dtype), targets + noise
        batch = evidence.gaussian_batch(outputs.detach(), targets.detach(), noise, noise_std)
        return nn.functional.mse_loss(outputs, perturbed, reduction="sum"), batch

    def _weighted_nlls(
        self, outputs: Any, targets: Any, ids: Tensor, nll: NLL
    ) -> tuple[Tensor, evidence.Batch]:
        """Returns Σ 2 · weight · nll over the members and the rows, and the batch's statistics.

        Twice a Gaussian's nll is (y − f)² / σ², and the weights average 1.
        """
        if not callable(nll):
            raise ValueError(f"nll must be a function of an output and the targets, not {nll!r}")
        shapes = [tuple(out.shape) for out in tree_leaves(outputs) if isinstance(out, Tensor)]
        has_rows = not shapes or any(len(ids) in shape[1:] for shape in shapes)
        if not has_rows or any(shape[:1] != (self.members,) for shape in shapes):
            raise ValueError(
                f"outputs must begin with an axis of {self.members} members, and have a row for "
                f"each of the {len(ids)} ids, but have the shape {', '.join(map(str, shapes))}"
            )
        for target in _numbers_in(targets):
            if target.ndim and len(ids) not in target.shape:  # Sequences may put time first.
                raise ValueError(
                    f"targets must have a row for each of the {len(ids)} ids, "
                    f"but have the shape {tuple(target.shape)}"
                )
            if target.is_floating_point():
                checks.real("targets", target, target.device, checks.precision(target))
        each = (own_part(outputs, member) for member in range(self.members))
        values = [checks.tensor("nll's result", nll(output, targets)) for output in each]
        nlls = torch.stack([checks.shaped("nll's result", v, ids.shape, "of ids") for v in values])
        weights = _placed(draws.exponential(self._keys.value, ids), nlls)
        batch = evidence.weighted_batch(nlls.detach().to(weights), weights)
        return 2 * (weights * nlls).sum(), batch

    def _prior_stds(self) -> list[float]:
        """Returns each trained weight's prior deviation at present."""
        prior_std, width = self.prior_std, self._evidence.estimates.prior_width
        return [prior_std or width * spread for spread in self._spreads.tolist()]

    def _rescale_anchors(self) -> None:
        """Rescales the anchors to their estimated width, whenever they are over 1% from it."""
        found = self._evidence.estimates
        each = zip(self._growths.tolist(), self._scales.tolist(), strict=True)
        for index, (growth, scale) in enumerate(each):
            wanted = found.anchor_width * growth**found.grown
            if growth and found.grown and abs(wanted / scale - 1) > 0.01:
                # Through `data`, since an earlier loss may still await its backward pass.
                self._anchors.get_buffer(self._stacked[index]).data.mul_(wanted / scale)
                self._scales[index] = wanted

    def _anchor_term(self) -> tuple[Tensor, float]:
        """Returns Σₘ (θₘ − θ₀ₘ)ᵀ Σ₀⁻¹ (θₘ − θ₀ₘ), and the `moved` of `evidence.updated`.

        Σ₀ has one variance for each weight tensor. `moved` is a member's mean squared distance from
        its anchor, in units of the initial prior, or 0 if the prior was given.
        """
        centres = self.anchors
        pairs: list[tuple[Tensor, Tensor]] = []
        for name, weight in self.module.named_parameters():
            if name in centres:
                pairs.append((weight, centres[name]))
            elif weight.requires_grad:
                raise ValueError(
                    f"{name!r} was frozen in the factory, so the members share it and it has no "
                    "anchor; to train it later, leave it trainable there and freeze it afterwards"
                )
        squares = torch.stack([anchors.squared_distance(*pair) for pair in pairs])
        if prior_std := self.prior_std:
            return squares.sum() / prior_std / prior_std, 0.0
        spreads, width = self._spreads.tolist(), self._evidence.estimates.prior_width
        totals = squares.tolist()
        each = totals, anchors.squared_lags(pairs, totals), self._growths.tolist(), spreads
        moved = sum(
            (total - lag * bool(growth)) / spread**2
            for total, lag, growth, spread in zip(*each, strict=True)
        )
        precisions = squares.new_tensor([(width * spread) ** -2 for spread in spreads])
        return squares.dot(precisions), moved / self.members

    def _weigh_evidence(
        self, batch: evidence.Batch, moved: float, rows: int, known_noise: float | None
    ) -> None:
        """Counts the step, and updates the estimates of whatever the user did not give."""
        self._evidence.count_step()
        prior_std = self.prior_std
        if prior_std and (known_noise or not batch.outputs):
            return
        if self._replicas is not None and torch.is_grad_enabled():
            batch = evidence.pooled(batch, self._replicas, self._spreads.device)
        old = self._evidence.estimates
        new = evidence.updated(old, batch, moved, rows, self._size, known_noise)
        self._evidence.keep(new.without_prior() if prior_std else new)


def _process_group(wrapper: DistributedDataParallel | None) -> Any:
    """Returns the group of processes whose batches are to be pooled, if any."""
    # Under `join`, a process that has run out of rows would never answer.
    return None if wrapper is None or wrapper._join_config.enable else wrapper.process_group


def _ties(module: nn.Module) -> list[tuple[str, str]]:
    """Pairs each further name of a tied weight or buffer with its first name."""
    firsts: dict[Tensor, str] = {}
    named = *module.named_parameters(remove_duplicate=False), *module.named_buffers("", True, False)
    return [(name, firsts[own]) for name, own in named if firsts.setdefault(own, name) != name]


def _tie_again(ties: list[tuple[str, str]], ensemble: Ensemble, _: Any) -> None:
    """Mends the ties that loading with `assign=True` breaks."""
    for name, first in ties:
        path, _, own = name.rpartition(".")
        setattr(ensemble.module.get_submodule(path), own, attrgetter(first)(ensemble.module))


def _optional(name: str, setting: Any) -> float | None:
    return None if setting is None else _checks.positive(name, checks.plain(setting))


def _row_ids(ids: Any) -> Tensor:
    """Returns the ids as a (batch,) int64 tensor on the host."""
    keys = checks.integers("ids", ids)
    return checks.shaped("ids", keys, keys.shape[:1] or (1,), "(batch,)")


def _numbers_in(targets: Any) -> list[Tensor]:
    """Returns the tensors, arrays and floats in an nll's targets, however nested, as tensors."""
    numbers = (t for t in tree_leaves(targets) if isinstance(t, Tensor | np.ndarray | float))
    return [t if isinstance(t, Tensor) else checks.tensor("targets", t) for t in numbers]


def _placed(draws: Tensor, like: Tensor) -> Tensor:
    """Moves draws to the device of `like`, in its precision or at least float32.

    The cast comes first, because an Apple GPU has no float64.
    """
    return draws.to(checks.precision(like)).to(like.device)
