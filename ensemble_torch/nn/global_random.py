"""Seeds the global random generators for a while, since a user's module can use no others."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ensemble_torch._locks import Lock, rest

_LOCK = Lock()  # Two threads that overlapped would restore each other's seed.


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds torch's, NumPy's and Python's generators with 32 bits, and then puts them back."""
    if _LOCK.callers:  # A fork is waiting.
        rest()
    with _LOCK.mutex:
        generators = _torch_generators()
        states = [generator.get_state() for generator in generators]
        numpy_state, python_state = np.random.get_state(), random.getstate()
        for generator in generators:
            generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            # If CUDA started meanwhile, undo its draws.
            for generator in _torch_generators()[len(generators) :]:
                generator.manual_seed(generator.initial_seed())


def torch_states() -> list[bytes]:
    """Returns a value that changes with every draw from torch's global generators."""
    return [generator.get_state().numpy().tobytes() for generator in _torch_generators()]


def other_states() -> str:
    """Returns a value that changes with every draw from NumPy's or Python's global generator."""
    return repr((np.random.get_state(), random.getstate()))


def _torch_generators() -> list[torch.Generator]:
    """Returns the CPU's global generator, any Apple GPU's, and CUDA's once that has started.

    A module on the CPU must not start CUDA.
    """
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    on_apple = [torch.mps._get_default_mps_generator()] if torch.backends.mps.is_available() else []
    return [torch.default_generator, *on_apple, *on_gpus]
