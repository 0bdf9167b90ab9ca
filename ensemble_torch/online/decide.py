"""The agent's choice rule, for the scores of members that the user trains."""

from typing import Any

import numpy as np
import torch

from ensemble_torch import _checks
from ensemble_torch._arrays import Array
from ensemble_torch.online.chooser import rank
from ensemble_torch.online.decision import Decision
from ensemble_torch.online.inputs import as_mask, require_allowed
from ensemble_torch.online.observation import Observation


def decide(
    scores: Any,
    mask: Any = None,
    top_k: int | None = None,
    x: Any = None,
    *,
    generator: torch.Generator | np.random.Generator | None = None,
) -> Decision:
    """Takes a random member's best allowed action, and finds that action's exact probability.

    Args:
        scores: (members, actions), or (batch, members, actions) for a draw in each row. A batch
            needs two members and two actions or more, since an ensemble's (members, items, 1) or
            (members, 1, arms) output would otherwise pass for one.
        mask: (actions,) or (batch, actions), true for the allowed actions. An action to which
            all the members give −∞ is not allowed either.
        top_k: asks for that many actions, best first.
        x: the (features,) context or the (actions, features) candidates, after any batch axis.
            It only goes into the decision, where `evaluate` finds it.
        generator: draws the member and breaks ties. By default, each call has a fresh one.

    Returns:
        A `Decision`, which also holds the mask and any candidates.
    """
    samples = _checks.numbers("scores", scores)
    if samples.ndim not in (2, 3) or 0 in samples.shape[-2:]:
        raise ValueError(
            f"scores must be (members, actions) or (batch, members, actions), not {samples.shape}"
        )
    if samples.ndim == 3 and 1 in samples.shape[1:]:
        raise ValueError(
            f"scores of the shape {samples.shape} look like an ensemble's own output for one "
            f"decision, so pass scores.squeeze({2 if samples.shape[2] == 1 else 1}), which is "
            "(members, actions). For a real batch with one member or one action, call decide "
            "for each row"
        )
    k = 1 if top_k is None else _checks.whole("top_k", top_k)
    seen = _observation(samples, mask, x, k)
    samples = np.where(seen.mask[:, None], samples, 0)  # type: ignore[index]
    random = _numpy_generator(generator)
    draws = random.random((seen.rows, 2))
    ranking, chances, members = rank(_checks.array("scores", samples), seen, k, draws, 0.0, random)
    kept = {"member": members, "mask": seen.mask, "candidates": seen.candidates}
    return seen.decision(ranking, chances, top_k and k, kept)


def _observation(samples: Array, mask: Any, x: Any, least: int) -> Observation:
    """Checks the mask and x against the scores, and gives both a batch axis."""
    batch, actions = samples.shape[:-2], samples.shape[-1]
    allowed = np.ones(actions, bool) if mask is None else as_mask(_checks.array("mask", mask))
    if allowed.shape not in ((actions,), (*batch, actions)):
        raise ValueError(f"mask must be one true or false for each of the {actions} actions")
    allowed = (allowed & (samples != -np.inf).any(-2)).reshape(-1, actions)
    require_allowed(allowed.sum(1).min(initial=actions), least)
    features: Array = np.empty((*batch, 0)) if x is None else _checks.array("x", x)
    if not features.ndim or features.shape[:-1] not in (batch, (*batch, actions)):
        raise ValueError(
            f"for scores of the shape {samples.shape}, x must be a context or {actions} candidates "
            f"after any batch axis, not {features.shape}. In scores, the batch comes before members"
        )
    features = features if batch else features[None]
    context, candidates = (features, None) if features.ndim == 2 else (None, features)
    return Observation(bool(batch), context, candidates, allowed)


def _numpy_generator(generator: Any) -> np.random.Generator:
    if isinstance(generator, torch.Generator):
        seed = torch.randint(2**62, (), generator=generator, device=generator.device)
        return np.random.default_rng(int(seed))
    if generator is None or isinstance(generator, np.random.Generator):
        return np.random.default_rng(generator)
    # A number would give every call the same member, and so make the probabilities untrue.
    raise ValueError(f"generator must be a torch or NumPy Generator, not {generator!r}")
