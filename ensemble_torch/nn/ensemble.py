"""Members of any module, with their anchors and their perturbed-target loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from ensemble_torch import _checks, _modes
from ensemble_torch.nn import anchors, checks, draws, evidence, version_1
from ensemble_torch.nn.buffers import Constant, Setting
from ensemble_torch.nn.building import build_members
from ensemble_torch.nn.joining import own_part
from ensemble_torch.nn.replica import Tensors
from ensemble_torch.nn.stack import Stack

NLL = Callable[[Any, Any], Tensor]
"""From one member's output and the targets to each row's negative log likelihood, (batch,)."""


class Step(NamedTuple):
    """One call of `Ensemble.loss`, as its listeners are told of it."""

    data_loss: Tensor
    anchor_loss: Tensor
    outputs: Any
    has_noise: bool
    """False under an nll."""


class Ensemble(Stack):
    """`members` modules from `factory`, each anchored to its own draw from the prior.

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
        super().__init__(module, priors, attributes)
        self._anchors = anchors.holder({name: prior.anchors for name, prior in priors.items()})
        device = next(iter(priors.values())).start.device
        spreads = torch.tensor([prior.std for prior in priors.values()], device=device)
        self.register_buffer("_spreads", spreads)
        # One member has no spread to widen, and no way to tell how wide it should be.
        centred = [prior.is_centred and members > 1 for prior in priors.values()]
        self._centred = Constant(torch.tensor(centred)).to(device)
        self._keys = Constant(draws.member_keys(seed, members)).to(device)
        self._noise_std = Setting(noise_std).to(device)
        self._prior_std = Setting(prior_std).to(device)
        self._evidence = evidence.Evidence().to(device)
        self._listeners: list[Callable[[Step], None]] = []
        self._replicas: Any = None
        """The process group, if DistributedDataParallel made the latest training call."""

    @property
    def noise_std(self) -> float:
        """The deviation of the targets' noise, as it was given or as measured so far."""
        return self._noise_std.number or self._evidence.estimates.noise_std

    @property
    def prior_std(self) -> float | None:
        """The deviation of every weight's prior, if one was given."""
        return self._prior_std.number

    @property
    def anchors(self) -> Tensors:
        """Each trained weight's (members, ...) anchors, by its name in the factory's module."""
        drawn, width = dict(self._anchors.named_buffers()), self._evidence.estimates.anchor_width
        if width == 1:
            return drawn
        centred = dict(zip(self._stacked, self._centred.value.tolist(), strict=True))
        return {name: width * own if centred[name] else own for name, own in drawn.items()}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the module returns for these arguments, with a first axis of members."""
        if self.training and torch.is_grad_enabled():
            self._replicas = _data_parallel_group()
        return super().forward(*args, **kwargs)

    def perturbations(self, ids: Any, outputs: int | None = None) -> Tensor:
        """Returns what each member adds to the targets of the rows with these ids.

        It is (members, batch), or (members, batch, outputs) for several `outputs` in a row.
        """
        width = 1 if outputs is None else _checks.whole("outputs", outputs)
        weight = next(iter(self._weights().values()))
        noise = _placed(self.noise_std * self._unit_noise(_row_ids(ids), width), weight)
        return noise.squeeze(2) if outputs is None else noise

    def loss(
        self, outputs: Any, targets: Any, ids: Any, rows: int, nll: NLL | None = None
    ) -> Tensor:
        """Estimates Σₘ Lₘ / rows from a minibatch, which in training mode also serves as evidence.

        Lₘ(θ) = Σₛ (yₛ + wₛₘ − f_θ(xₛ))² / σ² + (θ − θ₀ₘ)ᵀ Σ₀⁻¹ (θ − θ₀ₘ). While σ is measured, the
        result is multiplied by σ², so that it is in the targets' squared units.

        Args:
            outputs: the ensemble's, as (members, batch, ...).
            targets: (batch, ...), in the shape of one member's outputs.
            ids: (batch,): each row's own integer key, which fixes its perturbations.
            rows: the size of the whole data set.
            nll: from one member's output and the targets to each row's negative log likelihood.
                A row's term is then 2 · nll, times a fixed Exp(1) weight for each member.
        """
        ids, rows = _row_ids(ids), _checks.whole("rows", checks.plain(rows))
        if not len(ids):
            raise ValueError("ids must name at least one row")
        known_noise, noise_std = self._noise_std.number, self.noise_std
        if nll is None:
            terms, batch = self._squared_errors(outputs, targets, ids, noise_std)
        else:
            terms, batch = self._weighted_nlls(outputs, targets, ids, nll)
        data_loss, (anchor_loss, moved) = terms.sum() / len(ids), self._anchor_term()
        anchor_loss = anchor_loss / rows
        if nll is None and known_noise:
            data_loss = data_loss / noise_std**2
        elif nll is None:  # Dividing by a σ that falls would raise the learning rate without limit.
            anchor_loss = anchor_loss * noise_std**2
        if self.training:
            self._weigh_evidence(batch, moved, rows, known_noise)
        for listener in self._listeners:
            listener(Step(data_loss.detach(), anchor_loss.detach(), outputs, nll is None))
        return data_loss + anchor_loss

    def extra_repr(self) -> str:
        given = f"noise_std={self._noise_std.number}, prior_std={self.prior_std}"
        return f"{super().extra_repr()}, {given}"

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not write into the original's charts, or wait for its replicas."""
        return super().__getstate__() | {"_listeners": [], "_replicas": None}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        own = {name: getattr(self, name) for name in ("_noise_std", "_prior_std", "_centred")}
        version_1.upgrade(state, prefix, _evidence=evidence.Evidence(), **own)
        super()._load_from_state_dict(state, prefix, *others)

    def _unit_noise(self, ids: Tensor, outputs: int) -> Tensor:
        """(members, batch, outputs): w / σ, drawn on the host so that all devices agree."""
        return draws.normal(self._keys.value.unsqueeze(1), ids, outputs)

    def _squared_errors(
        self, outputs: Any, targets: Any, ids: Tensor, noise_std: float
    ) -> tuple[Tensor, evidence.Batch]:
        """Returns (y + w − f)² as (members, batch, outputs), and the evidence in it."""
        if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
            raise ValueError("without nll, outputs must be one tensor of floating-point numbers")
        if outputs.shape[:2] != (self.members, len(ids)):
            raise ValueError(
                f"outputs must begin with the axes (members, number of ids) = "
                f"{(self.members, len(ids))}, but have the shape {tuple(outputs.shape)}"
            )
        targets = checks.real("targets", targets, outputs.device, checks.precision(outputs))
        targets = checks.shaped("targets", targets, outputs.shape[1:], "of one member's outputs")
        noise = _placed(noise_std * self._unit_noise(ids, targets[0].numel()), targets)
        residuals = (targets - outputs).reshape(noise.shape) + noise
        return residuals.square(), evidence.gaussian_batch(residuals.detach(), noise, noise_std)

    def _weighted_nlls(
        self, outputs: Any, targets: Any, ids: Tensor, nll: NLL
    ) -> tuple[Tensor, evidence.Batch]:
        """Returns 2 · weight · nll as (members, batch), and the evidence in it.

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
        weights = _placed(draws.exponential(self._keys.value.unsqueeze(1), ids), nlls)
        return 2 * weights * nlls, evidence.weighted_batch(nlls.detach().to(weights), weights)

    def _prior_stds(self) -> Tensor:
        """(weights,): each trained weight's prior deviation at present."""
        spreads = self._spreads.to(checks.precision(self._spreads))
        if prior_std := self.prior_std:
            return torch.full_like(spreads, prior_std)
        return spreads * self._evidence.estimates.prior_width

    def _steps(self) -> int:
        """The number of calls of `loss` in training mode."""
        return int(self._evidence.steps)

    def _anchor_term(self) -> tuple[Tensor, float]:
        """Returns Σₘ (θₘ − θ₀ₘ)ᵀ Σ₀⁻¹ (θₘ − θ₀ₘ), and the evidence in it for the prior's width.

        Σ₀ has one variance for each weight tensor.
        """
        centres, pairs = self.anchors, []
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
        lags = torch.stack([anchors.squared_lag(*pair) for pair in pairs])
        own = squares.detach() - lags * self._centred.bytes
        moved = float((own / self._spreads / self._spreads).sum()) / self.members
        return (squares / self._prior_stds().square()).sum(), moved

    def _weigh_evidence(
        self, batch: evidence.Batch, moved: float, rows: int, known_noise: float | None
    ) -> None:
        self._evidence.steps += 1
        if self._replicas is not None and torch.is_grad_enabled():
            batch = evidence.pooled(batch, self._replicas, self._spreads.device)
        parameters = sum(anchor.numel() for anchor in self._anchors.buffers()) // self.members
        old = self._evidence.estimates
        new = evidence.updated(old, batch, moved, rows, parameters, known_noise)
        self._evidence.keep(new._replace(prior_width=1, anchor_width=1) if self.prior_std else new)


def _data_parallel_group() -> Any:
    """The group of the DistributedDataParallel whose `forward` is running, if there is one."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    # Under `join`, a process that has run out of rows would never answer.
    return None if wrapper is None or wrapper._join_config.enable else wrapper.process_group


def _optional(name: str, setting: Any) -> float | None:
    return None if setting is None else _checks.positive(name, checks.plain(setting))


def _row_ids(ids: Any) -> Tensor:
    """(batch,)"""
    keys = checks.integers("ids", ids)
    return checks.shaped("ids", keys, keys.shape[:1] or (1,), "(batch,)")


def _numbers_in(targets: Any) -> list[Tensor]:
    """Of whatever an nll takes."""
    numbers = (t for t in tree_leaves(targets) if isinstance(t, Tensor | np.ndarray | float))
    return [t if isinstance(t, Tensor) else checks.tensor("targets", t) for t in numbers]


def _placed(draws: Tensor, like: Tensor) -> Tensor:
    """The cast comes first, because an Apple GPU has no float64."""
    return draws.to(checks.precision(like)).to(like.device)
