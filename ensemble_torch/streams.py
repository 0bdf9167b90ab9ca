"""Named random streams of one seed. Nothing here reads or changes global random state."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ensemble_torch.storage.state import Stateful


class Stream(Stateful):
    """One sequence of random numbers, as float64 tensors on one device.

    `numpy` is the generator behind it, for the distributions that have no method here.
    """

    _saved = {"generator": "numpy"}

    def __init__(self, seed: np.random.SeedSequence, device: torch.device) -> None:
        self.numpy = np.random.Generator(np.random.SFC64(seed))
        self.device = device

    def normal(self, *shape: int) -> Tensor:
        if self.device.type == "cuda":
            return self._on_gpu(shape, "normal_")
        return self._place(self.numpy.standard_normal(shape))

    def uniform(self, *shape: int) -> Tensor:
        """Draws from [0, 1)."""
        if self.device.type == "cuda":
            return self._on_gpu(shape, "uniform_")
        return self._place(self.numpy.random(shape))

    def integers(self, count: int, *shape: int) -> Tensor:
        """Draws from 0, ..., count - 1, as int64."""
        if self.device.type == "cuda":
            return (self.uniform(*shape) * count).long()
        return self._place((self.numpy.random(shape) * count).astype(np.int64))

    def position(self) -> Any:
        """Something that changes with every draw, and that `rewind` goes back to."""
        state = self.numpy.bit_generator.state
        return {**state} | {"state": {"state": state["state"]["state"].tolist()}}

    def rewind(self, position: Any) -> None:
        self.numpy.bit_generator.state = position

    def jump(self, key: int) -> None:
        """Goes on with an unrelated sequence, which depends on the present one and on `key`."""
        self.rewind(np.random.SFC64([int(self.numpy.integers(2**63)), key]).state)

    def fork(self) -> "Stream":
        """A new stream, whose use does not move this one."""
        return Stream(np.random.SeedSequence(int(self.numpy.integers(2**63))), self.device)

    def _place(self, draws: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(draws)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)

    def _on_gpu(self, shape: tuple[int, ...], fill: str) -> Tensor:
        # Seeding every draw from the host keeps the stream's state portable between devices.
        generator = torch.Generator(self.device).manual_seed(int(self.numpy.integers(2**63)))
        draws = torch.empty(shape, dtype=torch.float64, device=self.device)
        return getattr(draws, fill)(generator=generator)


@dataclass(frozen=True)
class Streams:
    """Opens independent streams by name. The same name always starts the same sequence."""

    seed: int
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    path: tuple[int, ...] = ()

    def open(self, name: str) -> Stream:
        key = self.branch(name).path
        return Stream(np.random.SeedSequence(self.seed, spawn_key=key), self.device)

    def branch(self, name: str) -> "Streams":
        """A family of streams that is independent of this one."""
        return Streams(self.seed, self.device, (*self.path, zlib.crc32(name.encode())))
