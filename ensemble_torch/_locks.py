"""Locks that take turns, that a learner can let go for a while, and that are safe across a fork."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import get_ident

_ALL: "weakref.WeakKeyDictionary[Lock, None]" = weakref.WeakKeyDictionary()


class Lock:
    """A re-entrant lock that goes to a waiting thread before its last owner can take it again.

    With `threading.RLock`, a thread that learns in a tight loop would keep the others out.
    """

    def __init__(self) -> None:
        self._held, self._queue = threading.Lock(), threading.Lock()
        self._owner, self._depth = 0, 0
        self.is_lent = False
        """Whether a thread has let it go by `released`, and is at work meanwhile."""
        _ALL[self] = None

    def acquire(self, timeout: float = -1) -> bool:
        """Takes the lock, and returns False if that took more than `timeout` seconds."""
        if self._owner != (thread := get_ident()):
            is_free = not self._queue.locked() and self._held.acquire(False)
            if not (is_free or self._wait(timeout)):
                return False
            self._owner = thread
        self._depth += 1
        return True

    def _wait(self, timeout: float) -> bool:
        if not self._queue.acquire(True, timeout):
            return False
        try:
            return self._held.acquire(True, timeout)
        finally:
            self._queue.release()

    def release(self, *_: object) -> None:
        if self._owner == get_ident():  # Ctrl-C may have cut short the wait for it.
            self._depth -= 1
            if not self._depth:
                self._owner = 0
                self._held.release()

    __enter__, __exit__ = acquire, release

    def is_mine(self) -> bool:
        return self._owner == get_ident()

    def forget_other_threads(self) -> None:
        """Frees the lock from the threads that a forked child does not have."""
        self._queue = threading.Lock()
        if not self.is_mine():
            self._held, self._owner, self._depth = threading.Lock(), 0, 0


class _ThisThread(threading.local):
    releasable: Lock | None = None
    """The lock that `released` lets go."""
    for_fork: tuple[Lock, ...] = ()


this_thread = _ThisThread()


@contextmanager
def released() -> Iterator[bool]:
    """Lets other threads act during some work, which must then change nothing that they read.

    It yields whether there may be any. If not, the work is free to save itself a copy.
    """
    if (lock := this_thread.releasable) is None or threading.active_count() == 1:
        yield False
        return
    this_thread.releasable, lock.is_lent = None, True
    lock.release()
    try:
        yield True
    finally:
        lock.is_lent = False
        lock.acquire()
        this_thread.releasable = lock


def give_way() -> None:
    """Lets any thread that is waiting act, between two steps of a long piece of work."""
    if (lock := this_thread.releasable) is not None:
        lock.release()
        lock.acquire()


def _every_lock() -> list[Lock]:
    """Lists the locks, newest first, which is the order in which an agent takes them."""
    return [lock for ref in reversed(_ALL.keyrefs()) if (lock := ref()) is not None]


def _before_fork() -> None:
    """Waits for all the calls in other threads to end, so that the child gets whole agents."""
    locks, patience = _every_lock(), 0.1
    # A DataLoader forks within `fit`. Others may be waiting for us, and its workers need no agent.
    if any(lock.is_mine() for lock in locks):
        return
    this_thread.for_fork = tuple(locks)
    # One agent's listener may call another agent, so the order that works is found by trial.
    while locks and locks[0].acquire():
        if (busy := next((lock for lock in locks[1:] if not lock.acquire(patience)), None)) is None:
            return
        _release(locks)
        locks.sort(key=lambda lock: lock is not busy)
        patience *= 2


def _release(locks: Iterable[Lock]) -> None:
    for lock in locks:
        lock.release()


def _after_fork() -> None:
    _release(this_thread.for_fork)
    this_thread.for_fork = ()


def _in_child() -> None:
    for lock in _every_lock():
        lock.forget_other_threads()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
