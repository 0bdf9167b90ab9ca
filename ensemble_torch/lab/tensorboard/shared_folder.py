"""A watched model's charts, in a folder that may also hold an earlier job's or the user's own."""

import fnmatch
import json
import os
from pathlib import Path
from typing import Any

from ensemble_torch import _paths
from ensemble_torch.lab.tensorboard import board
from ensemble_torch.lab.tensorboard.board import Board
from ensemble_torch.storage.files import write_atomically

_BELOW = "ensemble_torch"
_OWNER = ".ensemble_torch-watched.json"
_ANY_EVENTS = "*tfevents*"  # TensorBoard's own rule.


class SharedFolder:
    """Decides where the charts of a model with these `settings` go, and which old points stay.

    The `notes` are shown with the settings, but may change from job to job.
    No chart changes before `start` or `board` is called, since a checkpoint may yet be loaded.
    """

    def __init__(self, path: Path, settings: dict[str, Any], notes: dict[str, Any]) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self._top, self._settings, self._notes = path, settings, notes
        self.path = path / _BELOW if (path / _BELOW / _OWNER).exists() else path
        """The folder that holds our event files."""
        self._board: Board | None = None

    def start(self, steps: int) -> None:
        """Goes on from a model that has taken this many steps, and drops any later points.

        The charts of another model are emptied, or TensorBoard would still show its settings.
        """
        self._make_way_for(os.listdir(self.path))
        self.close()
        settings, owner = self._settings, self.path / _OWNER
        # A loaded agent also names the defaults that it took, so it may have more settings.
        is_other = owner.exists() and json.loads(owner.read_bytes()).items() - settings.items()
        if is_other or not steps:
            board.wipe(self.path)
        write_atomically(owner, json.dumps(settings).encode())
        self._open(0 if is_other or not steps else steps + 1)

    def board(self) -> Board:
        """Returns the board for the next point."""
        self.make_way()
        return self._board or self._open(None)

    def make_way(self) -> None:
        """Moves our charts to a folder below, if another writer has come."""
        self._make_way_for(_paths.poll(self.path, _ANY_EVENTS))

    def last_step(self, name: str) -> int:
        """Returns the step of a chart's last point, or −1 if it has none."""
        self.make_way()
        return board.last_step(self.path, name)

    def close(self) -> None:
        if self._board:
            self._board.close()
        self._board = None

    def _open(self, first_step: int | None) -> Board:
        self._board = Board(self.path, first_step=first_step)
        self._board.settings(self._settings | self._notes)
        return self._board

    def _make_way_for(self, names: list[str]) -> None:
        """Leaves the top folder to any other writer's file among these.

        TensorBoard follows only a folder's last file, and a restart drops every writer's points.
        """
        events = fnmatch.filter(names, _ANY_EVENTS)
        if events != fnmatch.filter(events, board.OWN_FILES) and self.path == self._top:
            self.close()
            self.path = self._top / _BELOW
            self.path.mkdir(exist_ok=True)
            board.move(self._top, self.path)
            if (self._top / _OWNER).exists():
                (self._top / _OWNER).replace(self.path / _OWNER)
