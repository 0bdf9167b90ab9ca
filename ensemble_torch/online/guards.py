"""Decorators that let threads share an agent, and keep their torch modes away from it.

An agent has two locks. Every call holds `_lock`, but a call that learns lets it go during long
work, such as a refit. Such calls also hold `_learner_lock` throughout, so only one runs at a time.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ensemble_torch import _modes
from ensemble_torch._locks import Lock, this_thread

_Method = TypeVar("_Method", bound=Callable[..., Any])
_REST = 2e-4  # Seconds.


def new_locks() -> dict[str, Lock]:
    return {"_lock": Lock(), "_learner_lock": Lock()}  # The one that is taken first is the newer.


def reading(method: _Method) -> _Method:
    """Guards a method that may run while another thread is in the middle of learning."""

    @functools.wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            # A learner needs the interpreter after each torch call. Threads that act without a
            # break would keep it from there, and a refit of a second would take minutes.
            if self._lock.is_lent:
                time.sleep(_REST)
            if _modes.are_ordinary():
                return method(self, *args, **kwargs)
            with _modes.on_the_cpu():
                return method(self, *args, **kwargs)

    return cast(_Method, guarded)


def exclusive(method: _Method) -> _Method:
    """Guards a method that changes or copies what the agent has learned."""
    read = reading(method)

    @functools.wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._learner_lock:
            before = this_thread.releasable
            try:
                # An agent with state of its own could be seen half changed.
                this_thread.releasable = self._lock if self._has_only_a_model else None
                return read(self, *args, **kwargs)
            finally:
                this_thread.releasable = before

    return cast(_Method, guarded)
