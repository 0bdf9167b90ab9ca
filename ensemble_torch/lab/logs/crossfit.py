"""Fits ensembles to a log, so that each row is scored by one that has not seen it."""

import numpy as np
import torch
from numpy.typing import NDArray

from ensemble_torch import _modes
from ensemble_torch.agents.choice import vote_share
from ensemble_torch.exploration import explored
from ensemble_torch.heads import LinearHead, MLPHead
from ensemble_torch.lab.logs.estimators import Array
from ensemble_torch.lab.logs.log import Log
from ensemble_torch.model.model import Model
from ensemble_torch.online.observation import Observation
from ensemble_torch.streams import Streams
from ensemble_torch.tables import limits

HEADS: dict[str, type[LinearHead | MLPHead]] = {"mlp": MLPHead, "linear": LinearHead}
FOLDS = 5
_BLOCK = 256  # A fold's contexts or candidates that are scored at once, which bounds the memory.


def split(rows: int, random: np.random.Generator) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Row numbers, one line for each fold: those to train on, and those to score.

    A fold is scored after training on the next two, not on all four others. Two folds that train
    each other's policy share their luck, and the intervals then come out too narrow. Where there
    is only noise to learn, a 95% interval would cover the truth 91% of the time.
    """
    if rows < FOLDS:
        raise ValueError(f"the log is too thin to tell: it has {rows} rows, and needs {FOLDS}")
    folds = np.array_split(random.permutation(rows), FOLDS)
    # Folds differ by a row at most. Cutting or repeating it lets them be one tensor axis.
    cut = np.stack([fold[: rows // FOLDS] for fold in folds])
    trained = np.hstack([np.roll(cut, -1, axis=0), np.roll(cut, -2, axis=0)])
    return trained, np.stack([np.resize(fold, len(folds[0])) for fold in folds])


@_modes.on_the_cpu()
def cross_fit(x: Array, log: Log, head: str, seed: int) -> tuple[Array, Array]:
    """(rows, actions) twice: ensemble sampling's chance of each action, and its expected reward.

    x is the (rows, features) context. The policy keeps to the log's masks and adds its offsets.
    """
    streams, actions = Streams(seed), log.actions.arms
    trained, scored = split(len(x), streams.open("folds").numpy)
    model = Model(_head(head, x.shape[1], log), FOLDS, streams)
    played = Observation(True, x, log.candidates).played(actions[:, None])[:, 0]
    arms = actions if log.candidates is None else np.zeros_like(actions)
    known, arm, reward = (torch.from_numpy(a[trained]) for a in (played, arms, log.rewards))
    model.learn(known, arm, reward, converge=True)

    chances, expected = np.empty((2, *log.mask.shape))
    assert model.acting.exploration
    allowed = log.mask & log.tried
    step = _BLOCK if log.candidates is None else max(1, _BLOCK // allowed.shape[1])
    for start in range(0, scored.shape[1], step):
        rows = scored[:, start : start + step].ravel()
        candidates = None if log.candidates is None else log.candidates[rows]
        seen = Observation(True, x[rows], candidates, allowed[rows])
        values = _values(model, seen)
        expected[rows] = np.concatenate(values).mean(1)
        values = np.concatenate(explored(values, model.acting.exploration, model.loss.constants))
        if log.offsets is not None:
            values += log.offsets[rows, None]
        chances[rows] = vote_share(seen.masked(values))
    return chances, expected


def _head(kind: str, context: int, log: Log) -> LinearHead | MLPHead:
    if log.candidates is None:
        head = HEADS[kind](context, len(log.actions.names))
    else:
        head = HEADS[kind](log.candidates.shape[2], context=context)
    if isinstance(head, LinearHead):
        size = FOLDS * head.outputs * head.slopes**2
        limits.check("values in the linear head", size, limits.MAX_CELLS, "use the MLP head")
    return head


def _values(model: Model, seen: Observation) -> Array:
    """(folds, rows, members, actions) expected rewards, for rows that come fold after fold."""
    x = torch.from_numpy(seen.x).flatten(0, -2).unflatten(0, (FOLDS, -1))
    values = model.acting.to_reward(model.acting.outputs(x))
    values = values.reshape(FOLDS, model.members, seen.rows // FOLDS, -1)
    return values.swapaxes(1, 2).numpy()
