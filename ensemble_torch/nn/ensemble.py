"""Members of any module, with their anchors and their perturbed-target loss."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from ensemble_torch import _checks, _modes
from ensemble_torch.nn import (
    checks,
    draws,
    folding,
    migrations,
    tempering,
)
from ensemble_torch.nn.building import build_members
from ensemble_torch.nn.calls import Inputs
from ensemble_torch.nn.objective import Objective, placed, root_mean_square, row_ids
from ensemble_torch.nn.terms import NLL
from ensemble_torch.nn.units import Targets


class Ensemble(Objective):
    """Holds `members` modules from `factory`, each anchored to its own draw from the prior.

    Call it as you would call the module, and minimise `loss` with any optimiser. What it finds from
    the data changes only in training mode, and is part of its `state_dict`. With both `noise_std`
    and `prior_std`, it is exactly the method of Lu and Van Roy (2017).

    Building one leaves the global random state, and any module that the factory uses, as they were.
    The first training step calls the module once more, to see whether its last layer can work in
    standardised units. Outputs that are selected by index then share one mean and deviation. The
    targets share one noise if there are more of them than the widest `nn.Linear` has outputs.

    Args:
        factory: builds one new module. All the members share the weights that it freezes.
        members: how many there are.
        noise_std: the deviation of the targets' noise. None measures it, for each target.
        prior_std: the deviation of every weight's prior. None starts from the module's
            initialisation, and finds the width from the evidence and the units from the targets.
        seed: fixes the members, their anchors and their perturbations.
        perturbation_scale: multiplies the deviation of the perturbations, or of an `nll`'s row
            weights. 0 turns them off.
    """

    @_modes.ordinary()
    def __init__(
        self,
        factory: Callable[[], nn.Module],
        members: int = 10,
        noise_std: float | None = None,
        prior_std: float | None = None,
        seed: int = 0,
        *,
        perturbation_scale: float = 1.0,
    ) -> None:
        members, seed = _checks.whole("members", members), _checks.whole("seed", seed, 0)
        noise_std, prior_std = _optional("noise_std", noise_std), _optional("prior_std", prior_std)
        scale = _checks.number("perturbation_scale", checks.plain(perturbation_scale), 0)
        built = build_members(factory, members, prior_std, seed)
        super().__init__(built, noise_std, prior_std, scale, seed)
        self.register_load_state_dict_post_hook(partial(_after_loading, _ties(self.module)))

    @property
    def noise_std(self) -> float:
        """The deviation of the targets' noise, as it was given or as measured so far.

        With several targets, it is the root mean square of theirs.
        """
        return self._noise_std.number or float(root_mean_square(self._measured_stds()))

    @property
    def given(self) -> dict[str, float | None]:
        """The `noise_std` and the `prior_std` as given. None stands for one that it finds."""
        return {"noise_std": self._noise_std.number, "prior_std": self.prior_std}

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
        if not torch.compiler.is_compiling():
            self._follow_plan()
        wrapper = DistributedDataParallel._get_active_ddp_module()
        outputs = super().forward(*args, **kwargs)
        if wrapper is not None and wrapper.find_unused_parameters and torch.is_grad_enabled():
            # It would take a weight that no output uses for one with no gradient, but the anchor
            # term gives one to all.
            zero = sum(w.flatten()[:0].sum().real for w in self._weights().values())
            outputs = tree_map_only(Tensor, lambda t: t + zero if t.requires_grad else t, outputs)
        if self.training and torch.is_grad_enabled() and not _modes.is_exporting():
            vars(self)["_replicas"] = _process_group(wrapper)
            if not self._plan.is_made:
                self._remember_call((args, kwargs), outputs)
        return outputs

    def member(self, index: int) -> nn.Module:
        """Returns one member as an ordinary module, which follows the ensemble's training.

        Args:
            index: from 0 to `members` − 1.

        Returns:
            An instance of the factory's own class, with all its weights in the targets' units. Its
            gradients do not reach the ensemble's parameters. Its frozen weights are copies, so
            merging an adapter into them leaves the other members as they are. It keeps the device,
            the precision and the mode that the ensemble has now, and its `state_dict` loads into a
            module from the factory.
        """
        plan, member = self._follow_plan(), super().member(index)
        readouts = [] if plan.readout is None else [plan.readout]
        for name in readouts if plan.is_made else self._candidates:
            layers = member.get_submodule(name), self.module.get_submodule(name)
            folding.fold(*layers, self._units.table)
        return member

    def perturbations(self, ids: Any, outputs: int | None = None) -> Tensor:
        """Returns the noise that each member adds to the targets of these rows.

        Args:
            ids: (batch,): each row's own integer key, as given to `loss`.
            outputs: the number of targets in a row, if there are several.

        Returns:
            (members, batch), or (members, batch, outputs) if `outputs` is given. They are in the
            targets' units, at the present noise of each target.
        """
        width = 1 if outputs is None else _checks.whole("outputs", outputs)
        weight, stds = next(iter(self._weights().values())), self._measured_stds()
        is_own = not (self._noise_std.number or width % len(stds))
        std = stds.repeat(width // len(stds)) if is_own else self.noise_std
        noise = draws.normal(*self._keyed(row_ids(ids), torch.device("cpu")), width)
        noise = placed(self.perturbation_scale * std * noise, weight)
        return noise.squeeze(2) if outputs is None else noise

    def tempered(self, scores: Any) -> Tensor:
        """Scales the members' deviations from their mean, so as to explore as the agent does.

        The deviations shrink for actions that are as well known as those played, and grow for an
        action that has been neglected. With both `noise_std` and `prior_std`, they stay the same.

        Args:
            scores: (..., members, actions), in the units of the outputs that `loss` gets.

        Returns:
            Scores of the same shape for `decide`, with no gradient. They are as given before the
            first training step, and they tie for as long as all the targets have been equal.
        """
        scores = checks.tensor("scores", scores)
        if scores.ndim < 2 or scores.shape[-2] != self.members:
            raise ValueError(
                f"scores must be (..., members, actions) with {self.members} members, but have the "
                f"shape {tuple(scores.shape)}. For one decision, squeeze the axis that has 1"
            )
        found, plan = self._evidence.estimates, self._follow_plan()
        if not found.rows:  # With both settings given, it counts none.
            return scores.detach()
        own = Targets(*self._units.table[:, plan.columns].cpu().double())
        if own.least[0] <= own.most[0]:
            rule = tempering.for_rewards(found, own, self.noise_std**2)
        else:  # The loss has had an nll.
            rule = tempering.for_parameters(found)
        return tempering.tempered(scores, rule)

    @torch._disable_dynamo
    def loss(
        self, outputs: Any, targets: Any, ids: Any, rows: int | Tensor, nll: NLL | None = None
    ) -> Tensor:
        """Estimates the members' summed loss for each row, Σₘ Lₘ / rows, from a minibatch.

        Lₘ(θ) = Σₛ (yₛ + wₛₘ − f_θ(xₛ))² / σ² + (θ − θ₀ₘ)ᵀ Σ₀⁻¹ (θ − θ₀ₘ). Unless both σ and the
        prior were given, it is scaled to the size of one network's mean squared error or mean nll,
        so that the same learning rate suits it. In training mode, the call also updates the
        estimates of whatever was not given. After the first step, it never waits for a GPU.

        Args:
            outputs: (members, batch, ...): what the ensemble returned for the batch.
            targets: (batch, ...), in the shape of one member's outputs.
            ids: (batch,): each row's own integer key, which fixes its perturbations.
            rows: the size of the whole data set, as a number or a tensor.
            nll: maps one member's output and the targets to each row's negative log likelihood. A
                row's term is then 2 · nll, times a fixed Exp(1) weight for each member.

        Returns:
            A scalar tensor to call `backward` on.
        """
        return self._loss(outputs, targets, ids, rows, nll)

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *(f"{n}={v}" for n, v in self.given.items())])

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        migrations.of_ensemble(state, prefix, self)
        super()._load_from_state_dict(state, prefix, *others)

    @torch._disable_dynamo  # It would compile the code that copies a module again for each layer.
    def _call_members(self, inputs: Inputs) -> Any:
        return super()._call_members(inputs)


def _process_group(wrapper: DistributedDataParallel | None) -> Any:
    """Returns the group of processes whose batches are to be pooled, if any."""
    # Under `join`, a process that has run out of rows would never answer.
    return None if wrapper is None or wrapper._join_config.enable else wrapper.process_group


def _ties(module: nn.Module) -> list[tuple[str, str]]:
    """Pairs each further name of a tied weight or buffer with its first name."""
    firsts: dict[Tensor, str] = {}
    named = *module.named_parameters(remove_duplicate=False), *module.named_buffers("", True, False)
    return [(name, firsts[own]) for name, own in named if firsts.setdefault(own, name) != name]


def _after_loading(ties: list[tuple[str, str]], ensemble: Ensemble, _: Any) -> None:
    """Takes up the loaded plan, and mends the ties that loading with `assign=True` breaks."""
    ensemble._note_load()
    for name, first in ties:
        path, _, own = name.rpartition(".")
        setattr(ensemble.module.get_submodule(path), own, attrgetter(first)(ensemble.module))


def _optional(name: str, setting: Any) -> float | None:
    return None if setting is None else _checks.positive(name, checks.plain(setting))
