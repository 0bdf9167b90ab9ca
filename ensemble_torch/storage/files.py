"""Files that are whole or absent: atomic writes, and safetensors with a version and a checksum."""

import errno
import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ensemble_torch import _paths
from ensemble_torch._paths import PathLike

Place = PathLike | BinaryIO
DRAFTS = f".{_paths.HEX_ID}.partial"
"""The pattern of a file's name while it is being written."""
_ABANDONED_SECONDS = 3600


def write_atomically(path: PathLike, content: bytes) -> None:
    """A kill or a full disk at any moment leaves the previous file as it was."""
    target = _paths.local(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "There is no such folder", str(target.parent))
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("wb") as file:
            _remove_abandoned_drafts(draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    _sync_folder(target.parent)


def _remove_abandoned_drafts(new: Path) -> None:
    """Removes the drafts beside a new one that nobody has written to for an hour.

    A lock could not tell whether their writers live, since network drives do not all share locks
    between hosts. The time is the new draft's, as a file server's clock may differ from ours.
    """
    with suppress(OSError):
        oldest = new.stat().st_mtime - _ABANDONED_SECONDS
        for draft in map(new.with_name, _paths.poll(new.parent, DRAFTS)):
            with suppress(OSError):  # It has just been finished, or is another user's.
                if draft.stat().st_mtime < oldest:
                    draft.unlink()


def _sync_folder(folder: Path) -> None:
    """Makes a renaming outlast a power cut. Windows and some network drives cannot be asked."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write(path: Place, what: str, version: int, header: Any, tensors: dict[str, Tensor]) -> None:
    """Stores a JSON header and tensors as version `version` of the format named `what`."""
    text = json.dumps(header)
    metadata = {
        "format": f"ensemble_torch {what}",
        "format_version": str(version),
        "header": text,
        "sha256": _checksum(text, tensors),
    }
    try:
        content = safetensors.torch.save(tensors, metadata)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"cannot save the {what} ({error}): safetensors limits all that is not in tensors to "
            "100 MB, so keep long lists and dicts as tensors or arrays"
        ) from error
    write_atomically(path, content) if isinstance(path, str | os.PathLike) else path.write(content)


def read(path: Place, what: str, version: int) -> tuple[Any, dict[str, Tensor], int]:
    """The header, tensors and version that `write` stored, refusing versions after `version`."""
    try:
        with _on_disk(path, what) as name, safetensors.safe_open(name, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a saved {what}: {error}") from error
    found = metadata.get("format_version", "")
    if metadata.get("format") != f"ensemble_torch {what}" or not found.isdecimal():
        raise ValueError(f"{path} is damaged, or is not a saved {what}")
    if int(found) > version:
        raise ValueError(
            f"{path} has format version {found}, newer than this release reads ({version}); "
            "upgrade ensemble_torch"
        )
    if metadata.get("sha256") != _checksum(metadata.get("header", ""), tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    return json.loads(metadata["header"]), tensors, int(found)


@contextmanager
def _on_disk(place: Place, what: str) -> Iterator[str]:
    """The name of a file, since safetensors reads the metadata from nothing else."""
    if isinstance(place, str | os.PathLike):
        if (path := _paths.local(place)).is_dir():
            raise ValueError(f"{place} is a folder, but a saved {what} is one file")
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "copy").write_bytes(place.read())
        yield os.path.join(folder, "copy")


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
