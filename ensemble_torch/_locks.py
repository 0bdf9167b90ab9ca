"""Locks that are safe across a fork, and that Ctrl-C cannot leave held."""

import os
import threading
import time
import weakref

_ALL: "weakref.WeakKeyDictionary[Lock, None]" = weakref.WeakKeyDictionary()
_REST = 2e-4  # Seconds.


class Lock:
    """A re-entrant `mutex`, and the threads that have it or are waiting for it.

    Only `with` on one of `threading`'s own locks is safe, since KeyboardInterrupt can come between
    any two lines of Python. Such a lock is not fair, so a thread that sees other `callers` should
    `rest` before it takes it. A copy of a lock is a new one.
    """

    def __init__(self) -> None:
        self.mutex, self.callers = threading.RLock(), set[int]()
        self.is_held_for_fork = False
        _ALL[self] = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Lock, ()

    def is_mine(self) -> bool:
        return bool(self.mutex._is_owned())  # type: ignore[attr-defined]


def rest() -> None:
    """Lets another thread have the interpreter, and any lock for which it waits."""
    time.sleep(_REST)


def _every_lock() -> list[Lock]:
    """Lists the locks, newest first, which is the order in which an agent takes them."""
    return [lock for ref in reversed(_ALL.keyrefs()) if (lock := ref()) is not None]


def _before_fork() -> None:
    """Waits for all the calls in other threads to end, so that the child gets whole agents."""
    locks, patience = _every_lock(), 0.1
    # A DataLoader forks within `fit`. Others may be waiting for us, and its workers need no agent.
    if any(lock.is_mine() for lock in locks):
        return
    # One agent's listener may call another agent, so the order that works is found by trial.
    while busy := next((lock for lock in locks if not _take(lock, patience)), None):
        _after_fork()
        locks.sort(key=lambda lock: lock is not busy)
        patience *= 2


def _take(lock: Lock, patience: float) -> bool:
    lock.callers.add(threading.get_ident())
    if is_taken := lock.mutex.acquire(True, patience):
        lock.is_held_for_fork = True
    return is_taken


def _after_fork() -> None:
    for lock in _every_lock():
        if lock.is_held_for_fork and lock.is_mine():
            lock.is_held_for_fork = False
            lock.mutex.release()
        lock.callers.discard(threading.get_ident())


def _in_child() -> None:
    """Frees the locks from the threads that a forked child does not have."""
    for lock in _every_lock():
        Lock.__init__(lock)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
