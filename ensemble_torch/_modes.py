"""Keeps the caller's torch modes away from an agent.

A tensor made in inference mode can never be trained, and autocast changes what products return.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import is_autocast_enabled, is_grad_enabled, is_inference_mode_enabled


def are_ordinary() -> bool:
    """A quick test, so that a single step need not pay for `ordinary`."""
    return is_grad_enabled() and not (is_inference_mode_enabled() or is_autocasting())


def is_autocasting() -> bool:
    return is_autocast_enabled("cpu") or is_autocast_enabled("cuda")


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
