"""The rows of a `Dataset` or a `DataLoader`, once each."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch.utils import data

from ensemble_torch.nn.global_random import seeded

_BATCH = 256


def batches(source: Any, has_context: bool) -> list[tuple[Any, Any, Any, Any]]:
    """(x, context, actions, rewards) for each batch."""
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
    """A row that came twice would count as two observations, and `drop_last` would lose some."""
    options: dict[str, Any] = {"collate_fn": loader.collate_fn, "num_workers": loader.num_workers}
    size = loader.batch_size or (_BATCH if loader.batch_sampler is not None else None)
    if not isinstance(loader.dataset, data.IterableDataset) and size:
        is_plain = type(loader.batch_sampler) is data.BatchSampler
        sampler = loader.batch_sampler.sampler if is_plain else chain(*loader.batch_sampler)  # type: ignore[union-attr, misc]
        is_random = isinstance(sampler, data.RandomSampler | data.WeightedRandomSampler)
        options["sampler"] = None if is_random else sorted(set(map(int, sampler)))
    return iter(
        data.DataLoader(loader.dataset, size, worker_init_fn=loader.worker_init_fn, **options)
    )


def _split(batch: Any, has_context: bool) -> tuple[Any, Any, Any, Any]:
    if not isinstance(batch, tuple | list) or len(batch) < 3 + has_context:
        form = "x, context" if has_context else "x"
        raise ValueError(f"each of the Dataset's items must be a tuple ({form}, action, reward)")
    *x, actions, rewards = batch
    context = x.pop() if has_context else None
    return x[0] if len(x) == 1 else tuple(x), context, actions, rewards
