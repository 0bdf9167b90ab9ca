"""Paths as users give them, and cheap looks into their folders. It loads no other library."""

import fnmatch
import os
import re
import time
from pathlib import Path

PathLike = str | os.PathLike[str]
HEX_ID = 32 * "[0-9a-f]"
"""The pattern of a `uuid4().hex`, by which our temporary files differ from the user's."""

# `Path` turns s3:// into s3:/, and a single letter is a Windows drive.
_URL = re.compile(r"[a-z][a-z0-9+.:-]+:/", re.IGNORECASE)
_LARGE_FOLDER, _PAUSE_SECONDS = 1000, 60
_next_look: dict[tuple[Path, str], float] = {}


def local(path: PathLike) -> Path:
    """Expands a leading ~, and refuses a URL, which would otherwise become an odd local folder."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"a path must be the name of a file or folder, not {path!r:.80}")
    if _URL.match(text := os.fspath(path)):
        raise ValueError(
            f"{text} is a URL, and only local paths are supported; use a mounted folder, or copy "
            "the files to or from there yourself"
        )
    return Path(os.path.expanduser(text))


def poll(folder: Path, pattern: str) -> list[str]:
    """Returns the names in a folder that match a pattern, for a caller that will ask again.

    Listing a large folder takes longer than saving an agent. So one is listed only once a minute,
    and seems empty in between.
    """
    if time.monotonic() < _next_look.get((folder, pattern), 0):
        return []
    if len(names := os.listdir(folder)) > _LARGE_FOLDER:
        _next_look[folder, pattern] = time.monotonic() + _PAUSE_SECONDS
    return fnmatch.filter(names, pattern)
