"""Keeps the caller's torch modes away from an agent.

A tensor made in inference mode can never be trained, and autocast changes what products return. A
default device would claim the tensors that an agent on the CPU makes.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import is_autocast_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.utils._python_dispatch import _disable_current_modes


def is_traced() -> bool:
    """Whether a mode or a transform follows torch's operations, and would miss NumPy's."""
    return bool(_len_torch_function_stack() or _is_transformed())


def hides_values() -> bool:
    """Whether tensors may be stand-ins whose values cannot be read, as under vmap or a compiler."""
    return torch.compiler.is_compiling() or _is_transformed()


def _is_transformed() -> bool:
    return bool(_len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing())


@contextmanager
def untraced() -> Iterator[None]:
    """Hides work from whatever follows torch's operations, and makes its results plain tensors."""
    with torch._C._DisableFuncTorch(), _disable_current_modes(), torch.inference_mode(False):
        yield


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, so that nothing may be read from the device."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. In torch 2.11, torch's own test is true in any compile."""
    return torch.compiler._is_exporting_flag


def autocast_types() -> tuple[torch.dtype | None, ...]:
    kinds = "cpu", "cuda", "mps"
    return tuple(torch.get_autocast_dtype(k) if is_autocast_enabled(k) else None for k in kinds)


@contextmanager
def ordinary() -> Iterator[None]:
    """Gradients on, and inference mode and autocast off. It also serves as a decorator."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


@contextmanager
def on_the_cpu() -> Iterator[None]:
    """`ordinary`, with the CPU as the default device. Naming one slows every call to torch."""
    is_moved = torch.get_default_device().type != "cpu"
    with ordinary(), torch.device("cpu") if is_moved else nullcontext():
        yield
