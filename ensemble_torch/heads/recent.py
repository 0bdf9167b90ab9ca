"""A frozen network's latest outputs, so that learning from a decision does not run it again."""

from collections.abc import Callable

import torch
from torch import Tensor

from ensemble_torch.nn.draws import row_keys
from ensemble_torch.storage.state import Stateful

_KEPT = 1024  # Rows, unless the latest call had more.
_AT_ONCE = 256  # Rows that pass through the network together, which bounds its memory.


class Recent(Stateful):
    """Caches a frozen network's outputs for the latest rows, by each row's hash.

    It is saved, because a row's outputs may be rounded differently in another batch.
    """

    _saved = {"keys": "keys", "outputs": "outputs"}

    def __init__(self) -> None:
        self.keys: list[int] = []
        self.outputs = torch.empty(0)

    @torch.no_grad()
    def __call__(self, network: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """Returns the network's (rows, width) outputs, computing only those that are not cached."""
        if rows.is_meta:
            return network(rows)
        keys, known = row_keys(rows).tolist(), set(self.keys)
        if new := {key: row for row, key in enumerate(keys) if key not in known}:
            found = [network(part) for part in rows[[*new.values()]].split(_AT_ONCE)]
            found = [self.outputs, *found] if self.keys else found
            self.keys, self.outputs = [*self.keys, *new], torch.cat(found)
        places = {key: place for place, key in enumerate(self.keys)}
        outputs = self.outputs[[places[key] for key in keys]]
        if new and len(self.keys) > (kept := max(_KEPT, len(keys))):
            self.keys, self.outputs = self.keys[-kept:], self.outputs[-kept:].clone()
        return outputs
