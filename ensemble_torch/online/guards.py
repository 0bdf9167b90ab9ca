"""Decorators that let threads share an agent, and keep their torch modes away from it.

An agent has two locks. `_learner_lock` is held throughout a call that learns, so only one runs at a
time. `_lock` is held by a call that acts, and by a learner only while it changes what acting reads.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar, cast

from torch import is_grad_enabled, is_inference_mode_enabled
from torch._C import _is_any_autocast_enabled, _len_torch_function_stack

from ensemble_torch import _modes
from ensemble_torch._locks import rest

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _guard(method: _Method, learns: bool) -> _Method:
    @functools.wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        thread, learners = get_ident(), self._learner_lock.callers
        lock = self._learner_lock if learns else self._lock
        # A learner needs the interpreter after each torch call. Threads that act without a break
        # would keep it from there, and a refit of a second would take minutes.
        if (learners or (learns and self._lock.callers)) and thread not in learners:
            rest()
        try:
            lock.callers.add(thread)
            with lock.mutex:
                # A single step need not pay for a change of modes.
                is_special = _is_any_autocast_enabled() or is_inference_mode_enabled()
                if is_grad_enabled() and not (is_special or _len_torch_function_stack()):
                    return method(self, *args, **kwargs)
                with _modes.on_the_cpu():
                    return method(self, *args, **kwargs)
        except KeyboardInterrupt as error:
            _end_contexts(error)
            raise
        finally:
            lock.callers.discard(thread)

    return cast(_Method, guarded)


def reading(method: _Method) -> _Method:
    """Guards a method that may run while another thread is in the middle of learning."""
    return _guard(method, learns=False)


def learning(method: _Method) -> _Method:
    """Guards a method that learns, and that takes `_lock` itself for what acting reads."""
    return _guard(method, learns=True)


def exclusive(method: _Method) -> _Method:
    """Guards a method that changes or copies the agent, during which no other call may run."""
    return learning(reading(method))


def _end_contexts(error: BaseException) -> None:
    """Ends any `contextmanager` that was interrupted as it began or ended, and so was left open.

    It may hold the lock on the global generators, for as long as a notebook keeps the traceback.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(contextlib):
            frame.clear()
