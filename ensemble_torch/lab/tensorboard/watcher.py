"""What all watchers share: a folder of charts that never disturbs the loop that it shows."""

import atexit
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from ensemble_torch.lab.tensorboard.shared_folder import SharedFolder


class Watcher(ABC):
    """A listener that writes charts into `folder`, until it is closed.

    A subclass adds itself to `source.listeners` once it is ready. Closing takes it out again.
    """

    _open: ClassVar[dict[Path, "Watcher"]] = {}

    def __init__(
        self, source: Any, folder: Path, settings: dict[str, Any], notes: dict[str, Any]
    ) -> None:
        self._source, self._process, self._path = source, os.getpid(), folder.resolve()
        if earlier := self._open.get(self._path):  # As when a notebook's cell is run again.
            earlier.close()
        self._folder = SharedFolder(self._path, settings, notes)
        self._open[self._path] = self
        atexit.register(self.close)

    def close(self) -> None:
        """Writes the last point and stops watching."""
        if self._open.get(self._path) is self and not self._is_forked():
            with self._writing():
                self._write_point()
                self._folder.make_way()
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
        if self._open.get(self._path) is self:
            del self._open[self._path]
        atexit.unregister(self.close)
        self._folder.close()

    def _is_forked(self) -> bool:
        """A forked child must not write into its parent's file."""
        return os.getpid() != self._process

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # The step has been learned. An error now would have the caller send it again.
            self._detach()
            warnings.warn(f"watching has stopped: {error}", RuntimeWarning, stacklevel=7)
