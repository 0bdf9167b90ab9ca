"""What all watchers share: a folder of charts that never disturbs the loop that it shows."""

import atexit
import json
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from ensemble_torch.lab.tensorboard.board import Board, wipe


class Watcher(ABC):
    """A listener that writes charts into `folder` from `first_step` on, until it is closed.

    A subclass adds itself to `source.listeners` once it is ready. Closing takes it out again.
    """

    def __init__(
        self, source: Any, folder: Path, settings: dict[str, Any], first_step: int
    ) -> None:
        _claim(folder, settings, is_new=first_step == 1)
        self._source = source
        self._board, self._process = Board(folder, first_step=first_step), os.getpid()
        atexit.register(self.close)

    def close(self) -> None:
        """Writes the last point and stops watching."""
        if not self._is_forked():
            self._write_point()
        self._detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _write_point(self) -> None:
        """Charts what has come since the previous point, if anything has."""

    def _detach(self) -> None:
        # A new list, since the source may be going through the old one.
        self._source.listeners = [other for other in self._source.listeners if other is not self]
        atexit.unregister(self.close)
        self._board.close()

    def _is_forked(self) -> bool:
        """A forked child must not write into its parent's file."""
        return os.getpid() != self._process

    @contextmanager
    def _writing(self) -> Iterator[Board]:
        try:
            yield self._board
        except OSError as error:
            # The step has been learned. An error now would have the caller send it again.
            self._detach()
            warnings.warn(f"watching has stopped: {error}", RuntimeWarning, stacklevel=8)


def _claim(folder: Path, settings: dict[str, Any], is_new: bool) -> None:
    """Empties another model's charts. TensorBoard would go on showing its settings and its tags."""
    folder.mkdir(parents=True, exist_ok=True)
    owner = folder / "agent.json"
    # A loaded agent also names the defaults that it took, so it may have more settings.
    if is_new or (owner.exists() and json.loads(owner.read_bytes()).items() - settings.items()):
        wipe(folder)
    owner.write_text(json.dumps(settings, sort_keys=True))
