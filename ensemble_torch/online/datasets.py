"""The rows of a `Dataset` or a `DataLoader`, once each."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils import data

from ensemble_torch.nn.global_random import seeded

_BATCH = 256
_KEPT_OPTIONS = ["collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context"]
_KEPT_OPTIONS += ["timeout", "prefetch_factor"]


def batches(source: Any, has_context: bool) -> list[tuple[Any, Any, Any, Any]]:
    """Reads a `Dataset` or a `DataLoader` into batches of (x, context, actions, rewards)."""
    if not isinstance(source, data.Dataset | data.DataLoader):
        raise ValueError(
            "fit needs actions and rewards, unless it is given a Dataset or DataLoader"
        )
    loader = source if isinstance(source, data.DataLoader) else data.DataLoader(source, _BATCH)
    with seeded(0):  # A loader draws from torch's global generator, even if it does not shuffle.
        found = [_split(batch, has_context) for batch in _each_row_once(loader)]
    if not found:
        raise ValueError("the Dataset has no rows")
    return found


def _each_row_once(loader: data.DataLoader[Any]) -> Iterator[Any]:
    """Iterates over a loader's rows exactly once each, whatever its sampler.

    A row that came twice would count as two observations, and `drop_last` would lose some.
    """
    options = {name: getattr(loader, name) for name in _KEPT_OPTIONS}
    batched = loader.batch_sampler is not None
    if not isinstance(loader.dataset, data.IterableDataset):
        rows = _rows(loader.batch_sampler if batched else loader.sampler)
        takes_lists = not batched and isinstance(loader.sampler, data.BatchSampler)
        options["sampler"] = data.BatchSampler(rows, _BATCH, False) if takes_lists else rows
    size = (loader.batch_size or _BATCH) if batched else None
    return iter(data.DataLoader(loader.dataset, size, **options))


def _rows(sampler: Any) -> list[int]:
    """Lists all the rows that a sampler may draw."""
    if type(sampler) is data.BatchSampler:
        return _rows(sampler.sampler)
    if isinstance(sampler, data.RandomSampler):
        return list(range(len(sampler.data_source)))
    if isinstance(sampler, data.WeightedRandomSampler):
        return sampler.weights.nonzero().flatten().tolist()
    return sorted({row for drawn in sampler for row in np.ravel(drawn).tolist()})


def _split(batch: Any, has_context: bool) -> tuple[Any, Any, Any, Any]:
    if isinstance(batch, tuple | list) and len(batch) == 2 + has_context:  # Played candidates.
        batch = [*batch[:-1], None, batch[-1]]
    if not isinstance(batch, tuple | list) or len(batch) < 3 + has_context:
        form = "x, context" if has_context else "x"
        raise ValueError(f"each of the Dataset's items must be a tuple ({form}, action, reward)")
    *x, actions, rewards = batch
    context = x.pop() if has_context else None
    return x[0] if len(x) == 1 else tuple(x), context, actions, rewards
