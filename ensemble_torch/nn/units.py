"""Lets a module's last layer work in standardised units, whatever those of the targets are.

The layer's output is then centre + size × (W h + b), with a running centre and size for each
target. The optimiser sees only W and b, so the targets' units change nothing about the training.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ensemble_torch import _modes
from ensemble_torch._arrays import library
from ensemble_torch.nn import host
from ensemble_torch.nn.buffers import Memo, Uncast
from ensemble_torch.nn.evidence import Rates

_LEAST_RANGE = 1e-18  # The square of a smaller one is lost in float32.


class Targets(NamedTuple):
    """The running statistics of each target, each as (columns,)."""

    centre: Any = 0.0
    size: Any = 1.0
    """The deviation, once the target has varied."""
    variance: Any = 0.0
    least: Any = torch.finfo(torch.float32).max
    most: Any = -torch.finfo(torch.float32).max
    ties: Any = 0.0
    """The chance that two rows have the same target, as two visits without a click do."""
    squared_error: Any = 0.0
    """That of the members' mean. It is standardised if the layer is, and so is the noise."""
    noise_std: Any = 0.5
    """Only the first step uses this initial value."""


class Comparison(NamedTuple):
    """A batch in the units in which the members train."""

    outputs: Tensor
    """(members, rows, places, columns)"""
    y: Any
    """(rows, places, columns)"""
    size: Any
    """The size of one such unit, in the targets' own."""
    noise_std: Any
    """(columns,), as measured so far."""
    targets: Targets


class Plan(NamedTuple):
    """What the first training step has found out about the module and the loop."""

    is_made: bool = False
    widens: bool = False
    """Whether the members were still as the factory built them, so that they may be widened."""
    readout: str | None = None
    """The layer whose outputs reach the loss as they are, and which works in standardised units."""
    columns: slice = slice(0, 1)
    """Those of its outputs that do. With no such layer, the columns of `Targets` in use."""


class Units(Uncast):
    """Holds the `Targets` and the `Plan`, and converts a readout's outputs to the targets' units.

    There is a column for each output of the widest of the trained linear `layers`. The buffers
    cannot wait for the first step to get their shapes, since a copy for weight averaging may be
    made before it.
    """

    table: Tensor
    flags: Tensor
    """The `Plan` as 0s and 1s. Unlike an index, those can be read after averaging."""
    _may_double = True

    def __init__(self, layers: dict[str, nn.Linear], dtype: torch.dtype) -> None:
        super().__init__()
        self.has_bias = {name: layer.bias is not None for name, layer in layers.items()}
        width = max([1, *(layer.out_features for layer in layers.values())])
        self.register_buffer(
            "table", torch.tensor(Targets(), dtype=dtype)[:, None].repeat(1, width)
        )
        self.register_buffer("flags", torch.zeros(2 + len(layers) + width))
        self._plan = Memo(self._decoded, self.flags)
        self.used: Tensor | None = None
        """(2, width): the centres and sizes in the latest outputs that can be trained on."""

    @property
    def plan(self) -> Plan:
        return self._plan(self._buffers["flags"])

    def follow(self, plan: Plan, targets: Tensor | None) -> None:
        """Stores the plan. A readout's units come from these targets' mean, until two differ."""
        marks = torch.zeros(self.table.shape[1], device="cpu")
        marks[plan.columns] = 1
        is_readout = [name == plan.readout for name in self.has_bias]
        self.flags.copy_(torch.tensor([True, plan.widens, *is_readout, *marks.tolist()]))
        if plan.readout is not None and targets is not None:
            table, self.used = self.table[:, plan.columns], self.table[:2].clone()
            first = _by_column(targets, table.shape[1]).mean((0, 1)).nan_to_num(0, 0, 0)
            table[0], table[1] = (
                self.has_bias[plan.readout] * first,
                first.abs().where(first != 0, 1),
            )

    def compare(
        self, outputs: Tensor, targets: Tensor, ids: Any, rates: Rates | None, as_array: bool
    ) -> Comparison:
        """Brings the outputs and the targets into the units in which the members train.

        With `rates`, those units include this batch. Nothing is stored.
        """
        plan, table = self.plan, self.table
        own, centred = Targets(*host.values(table, as_array)[:, plan.columns]), None
        y = host.values(_by_column(targets, len(own.size)).to(table.dtype), as_array)
        outputs = outputs.to(table.dtype).reshape(len(outputs), *y.shape)
        if targets.requires_grad:  # As in torch's own losses, the targets get a gradient too.
            outputs = outputs - (targets - targets.detach()).reshape(y.shape)

        def shared(statistic: Any) -> Any:  # Selected outputs may be from any of the columns.
            return statistic if statistic.shape[0] == y.shape[2] else statistic.mean()[None]

        if plan.readout is None:
            own = _with_batch(own, y, ids, rates.recent, True)[0] if rates else own
            return Comparison(outputs, y, 1.0, shared(own.noise_std), own)
        if rates:  # A mean over all the rows soon stops moving the outputs.
            own, centred = _with_batch(own, y, ids, rates.share, self.has_bias[plan.readout])
        if centred is None or centred.shape != y.shape:
            centred = y - shared(own.centre)
        used = self.used if outputs.requires_grad and self.used is not None else table[:2].clone()
        outputs = (outputs - shared(used[0, plan.columns])) / shared(used[1, plan.columns])
        size = shared(own.size)
        return Comparison(outputs, centred / size, size, shared(own.noise_std), own)

    def noise_stds(self, table: Tensor) -> Tensor:
        """Returns each target's measured noise in its own units, from the table or a copy of it."""
        own = Targets(*table[:, self.plan.columns])
        return own.noise_std if self.plan.readout is None else own.noise_std * own.size

    def forward(self, standardised: Tensor) -> Tensor:
        units = self.table[:2].clone()  # The table changes before the backward pass.
        if torch.is_grad_enabled() and not _modes.is_exporting():
            vars(self)["used"] = units
        width = standardised.shape[-1]
        return torch.addcmul(units[0, :width], standardised, units[1, :width])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"used": None}

    def _decoded(self, flags: list[float]) -> Plan:
        start = 2 + len(self.has_bias)
        readouts = [name for name, flag in zip(self.has_bias, flags[2:], strict=False) if flag]
        used = [column for column, flag in enumerate(flags[start:]) if flag] or [0]
        readout = readouts[0] if readouts else None
        return Plan(bool(flags[0]), bool(flags[1]), readout, slice(used[0], used[-1] + 1))


class StandardisedLinear(nn.Linear):
    """A linear layer whose weights are in standardised units, and whose outputs are not."""

    units: Units

    def forward(self, input: Tensor) -> Tensor:
        return self.in_units(super().forward(input))

    def in_units(self, standardised: Tensor) -> Tensor:
        # Not in autocast's precision, which would lose a small spread around a large centre.
        return self.units.forward(standardised).to(self.weight.dtype)


def standardise(layer: nn.Module, units: Units | None) -> None:
    """Makes a linear layer work in these units, or with None makes it a plain one again."""
    layer.__class__ = StandardisedLinear if units else nn.Linear
    vars(layer).pop("units", None)
    if units:
        vars(layer)["units"] = units  # Not as a child, whose buffers would be each member's.


def _by_column(targets: Tensor, columns: int) -> Tensor:
    """Returns (rows, places, columns) targets, or one column if they do not end in that many."""
    return targets.reshape(len(targets), -1, columns if targets.shape[1:][-1:] == (columns,) else 1)


def _with_batch(old: Targets, y: Any, ids: Any, rate: Any, is_centred: bool) -> tuple[Targets, Any]:
    """Returns the statistics with one more batch, and its targets less the new centres.

    The targets `y` are (rows, places, columns), and `rate` is the batch's weight.
    """
    flat = y.reshape(-1, y.shape[2])
    centre = host.mix(old.centre, host.mean(flat), rate) if is_centred else old.centre
    centred, (least, most) = y - centre, host.extremes(flat)
    least, most = host.smaller(old.least, least), host.larger(old.most, most)
    variance = host.mix(old.variance, host.mean(centred.reshape(len(flat), -1) ** 2), rate)
    ties = old.ties
    if len(y) > 1:
        is_tie = (y[1:, 0] == y[:-1, 0]) & (ids[1:] != ids[:-1])[:, None]
        ties = host.mix(ties, is_tie.mean(0, dtype=ties.dtype), rate)
    size = library(y).where(least + _LEAST_RANGE < most, variance**0.5, old.size)
    return Targets(centre, size, variance, least, most, ties, *old[-2:]), centred
