"""Refuses what cannot fit in memory, before any of it is asked for."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch


def require(what: str, needed: int, device: torch.device | str) -> None:
    if needed > (total := _total(torch.device(device))):
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.1f} GB of memory, "
            f"and this machine's {device} has {total / 1e9:,.1f} GB for it"
        )


def free_on_gpu(device: torch.device) -> int:
    """With what this process has cached and is not using."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _total(device: torch.device) -> float:
    if device.type == "cuda":
        return free_on_gpu(device)
    total = math.inf
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([total, *_cgroup_limits(Path("/"))])


def _cgroup_limits(root: Path) -> Iterator[int]:
    """A container's or a SLURM job's, which may be set at any level above this process."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            is_v1 = "memory" in controllers.split(",")
            for group in (Path(own), *Path(own).parents) if is_v1 or not controllers else ():
                name = f"memory{group}/memory.limit_in_bytes" if is_v1 else f".{group}/memory.max"
                with suppress(OSError, ValueError):  # With no limit, it says "max".
                    yield int((root / "sys/fs/cgroup" / name).read_text())
