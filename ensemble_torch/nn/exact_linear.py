"""The paper's closed-form update, as a layer."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ensemble_torch import _checks, _memory, _modes
from ensemble_torch.nn import checks, draws, migrations, recursion
from ensemble_torch.nn.buffers import Constant, Setting
from ensemble_torch.streams import Streams


class ExactLinear(nn.Module):
    """Linear members that `update` keeps at the exact minimum of their loss, with no optimiser.

    Each output has the prior N(0, prior_std² I) on its weights, and no bias. The layer has only
    buffers, which are float64 until you cast them, and their size does not grow with the rows.
    `float()` makes the update less exact, and half precision is refused. A row costs about
    features × (features + members) operations, and each output stores that many numbers.

    Args:
        features: the width of a row of input.
        outputs: the number of outputs, such as arms. Each has weights of its own.
        members: how many there are.
        noise_std: the deviation of the targets' noise.
        prior_std: the deviation of every weight's prior.
        seed: fixes the anchors and the perturbations.
    """

    _state: Tensor
    """(outputs, features, features + members): one run's state in `recursion`."""
    _rows: Tensor

    @_modes.ordinary()
    def __init__(
        self,
        features: int,
        outputs: int = 1,
        members: int = 10,
        noise_std: float = 1.0,
        prior_std: float = 1.0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.features = _checks.whole("features", features)
        self.outputs = _checks.whole("outputs", outputs)
        self.members = _checks.whole("members", members)
        self._noise_std = Setting(_checks.positive("noise_std", checks.plain(noise_std)))
        prior_std = _checks.positive("prior_std", checks.plain(prior_std))
        seed = _checks.whole("seed", seed, 0)
        size = 8 * self.outputs * self.features * (self.features + self.members)
        _memory.require("this layer", 2 * size, "cpu")
        anchors = Streams(seed).open("anchors").normal(members, outputs, features).permute(1, 2, 0)
        root = torch.eye(features, dtype=torch.float64, device="cpu").expand(outputs, -1, -1)
        self.register_buffer("_state", prior_std * torch.cat([root, anchors], 2))
        self._keys = Constant(draws.member_keys(seed, members))
        self.register_buffer("_rows", torch.tensor(0))
        self.to(torch.get_default_device())

    @property
    def noise_std(self) -> float:
        """The deviation of the targets' noise, as it was given or loaded."""
        return self._noise_std.number or math.nan

    @property
    def weight(self) -> Tensor:
        """A (members, outputs, features) view of the members, which start at their anchors."""
        return self._state[..., self.features :].permute(2, 0, 1)

    def forward(self, phi: Any) -> Tensor:
        """Evaluates every member on these features.

        Args:
            phi: (..., features). The result is differentiable in it.

        Returns:
            (members, ..., outputs), in the precision of `phi` if that is floating-point.
        """
        phi = self._with_width(checks.tensor("phi", phi))
        dtype = phi.dtype if phi.is_floating_point() else self._state.dtype
        # With a copy, the backward pass is right even if an update comes before it.
        weight = self.weight.to(dtype, copy=phi.requires_grad)
        return torch.einsum("...f,mof->m...o", phi.to(dtype), weight)

    def update(self, phi: Any, targets: Any, output: Any = None, perturbations: Any = None) -> None:
        """Learns from new rows, by moving every member to the exact minimum of its loss.

        One row may come without any batch axis.

        Args:
            phi: (batch, features).
            targets: (batch,), or (batch, outputs) if there are several outputs and no `output`.
            output: (batch,), or one integer for all the rows: the output that each target is for.
            perturbations: (members, *the targets' shape), in the targets' units. By default they
                are drawn from the seed and from each row's place in the order.
        """
        state = self._state
        if state.dtype not in (torch.float32, torch.float64):
            raise ValueError(
                f"the update needs float32 or float64, not {state.dtype}: use .float()"
            )
        phi = self._with_width(checks.real("phi", phi, state.device, state.dtype).detach())
        if phi.ndim > 2:
            raise ValueError(f"phi must have the shape (batch, features), not {tuple(phi.shape)}")
        output = self._outputs_of_rows(output, phi.shape[:-1])
        targets = checks.real("targets", targets, state.device, state.dtype).detach()
        meaning = "(batch,)" if output.ndim < phi.ndim else "(batch, outputs), or come with output"
        targets = checks.shaped("targets", targets, output.shape, meaning)
        phi = phi.reshape(-1, self.features)
        if not len(phi):
            return
        noise = self._unit_noise(perturbations, targets, len(phi))
        a = phi.repeat_interleave(targets.numel() // len(phi), 0)
        by_run = a[None], output.reshape(1, -1), targets.reshape(1, -1), noise.T[None]
        with torch.autocast(state.device.type, enabled=False):
            recursion.update(state[None], *by_run, self.noise_std)
        self._rows += len(phi)

    def extra_repr(self) -> str:
        names = "features", "outputs", "members", "noise_std"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        migrations.from_version_1(state, prefix, _noise_std=self._noise_std)
        super()._load_from_state_dict(state, prefix, *others)

    def _with_width(self, phi: Tensor) -> Tensor:
        if phi.shape[-1:] != (self.features,):
            raise ValueError(
                f"phi must end in an axis of {self.features} features, "
                f"but has the shape {tuple(phi.shape)}"
            )
        return phi

    def _outputs_of_rows(self, output: Any, batch: torch.Size) -> Tensor:
        """Returns the output that each target is for: (*batch,), or (*batch, outputs) for all."""
        if output is None:
            return (
                torch.arange(self.outputs, device=self._state.device).expand(*batch, -1).squeeze(-1)
            )
        index = checks.integers("output", output).cpu()
        index = (
            checks.shaped("output", index, batch, "(batch,)") if index.ndim else index.expand(batch)
        )
        _checks.indices("output", index, self.outputs)
        return index.to(self._state.device)

    def _unit_noise(self, perturbations: Any, targets: Tensor, rows: int) -> Tensor:
        """Returns the (members, targets) perturbations, given or drawn, in units of the noise."""
        if perturbations is None:
            ids = int(self._rows) + np.arange(rows)
            unit = draws.normal(self._keys.value, ids, targets.numel() // rows)
            return unit.flatten(1).to(targets.dtype).to(targets.device)
        given = checks.real("perturbations", perturbations, targets.device, targets.dtype).detach()
        given = checks.shaped(
            "perturbations", given, (self.members, *targets.shape), "(members, batch)"
        )
        return given.reshape(self.members, -1) / self.noise_std
