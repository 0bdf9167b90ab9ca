"""Fits ensembles to a log, so that each row is scored by one that has not seen it."""

import numpy as np
import torch
from numpy.typing import NDArray

from ensemble_torch.agents.choice import vote_share
from ensemble_torch.ensemble import Ensemble
from ensemble_torch.heads import LinearHead, MLPHead
from ensemble_torch.lab.logs.estimators import Array
from ensemble_torch.lab.logs.reading import Log
from ensemble_torch.streams import Streams
from ensemble_torch.tables import limits

HEADS = {"mlp": MLPHead, "linear": LinearHead}
FOLDS = 5
_BLOCK = 256  # Rows of a fold that are scored at once, which bounds the memory.


def split(rows: int, random: np.random.Generator) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Row numbers, one line for each fold: those to train on, and those to score.

    A fold is scored after training on the next two, not on all four others. Two folds that train
    each other's policy share their luck, and the intervals then come out too narrow.
    """
    if rows < FOLDS:
        raise ValueError(f"the log is too thin to tell: it has {rows} rows, and needs {FOLDS}")
    folds = np.array_split(random.permutation(rows), FOLDS)
    # Folds differ by a row at most. Cutting or repeating it lets them be one tensor axis.
    cut = np.stack([fold[: rows // FOLDS] for fold in folds])
    trained = np.hstack([np.roll(cut, -1, axis=0), np.roll(cut, -2, axis=0)])
    return trained, np.stack([np.resize(fold, len(folds[0])) for fold in folds])


def cross_fit(x: Array, log: Log, head: str, seed: int) -> tuple[Array, Array]:
    """(rows, actions) twice: ensemble sampling's chance of each action, and its expected reward."""
    streams, arms = Streams(seed), len(log.actions.names)
    trained, scored = split(len(x), streams.open("folds").numpy)
    if head == "linear":
        size = FOLDS * arms * x.shape[1] ** 2
        limits.check("values in the linear head", size, limits.MAX_CELLS, "use the MLP head")
    model = Ensemble(HEADS[head](x.shape[1], arms), FOLDS, streams)
    model.fit(*(torch.from_numpy(a[trained]) for a in (x, log.actions.arms, log.rewards)))
    chances, expected = np.empty((2, len(x), arms))
    for start in range(0, scored.shape[1], _BLOCK):
        block = scored[:, start : start + _BLOCK]
        outputs = model.outputs(torch.from_numpy(x[block]))
        for rows, scores in zip(block, outputs.numpy(), strict=True):
            chances[rows] = vote_share(scores.swapaxes(0, 1))
        expected[block] = model.to_reward(outputs).mean(1).numpy()
    return chances, expected
