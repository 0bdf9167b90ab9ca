"""Sends a user's own loop to TensorBoard."""

from ensemble_torch import _paths, nn
from ensemble_torch._paths import PathLike
from ensemble_torch.lab.tensorboard.watch_agent import AgentWatcher
from ensemble_torch.lab.tensorboard.watch_training import TrainingWatcher
from ensemble_torch.lab.tensorboard.watcher import Watcher
from ensemble_torch.online.agent import OnlineAgent


def watch(agent: OnlineAgent | nn.Ensemble, logdir: PathLike) -> Watcher:
    """Charts an agent's later updates, or an `nn.Ensemble`'s later calls of `loss`, in `logdir`.

    It changes nothing that they do. The last point is written when the program ends, or by the
    result's `close`, which a `with` block calls. A step is one reward, or one call in training
    mode, so after a reload the charts go on from where the model was saved.

    An agent's point averages 10 rewards at first and 1,000 in a long run, or ten seconds of them.
    A row of weight w counts as w rows in its means and shares. For an ensemble, the rows of one
    evaluation make one point of the evaluation loss. The evaluation of an older checkpoint is not
    charted if that chart has already passed its step.
    """
    if isinstance(agent, OnlineAgent):
        return AgentWatcher(agent, _paths.local(logdir))
    if isinstance(agent, nn.Ensemble):
        return TrainingWatcher(agent, _paths.local(logdir))
    raise ValueError(
        f"watch takes an EnsembleSampling, OnlineAgent or nn.Ensemble and a folder, not {agent!r}"
    )
