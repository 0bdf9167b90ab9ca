"""How scores become actions, for many runs at once."""

from ensemble_torch.agents.arms import UCB1, ConjugateTS, FollowTheLeader
from ensemble_torch.agents.base import Agent
from ensemble_torch.agents.greedy import EpsilonGreedy, Greedy, Uniform
from ensemble_torch.agents.hypermodel import Hypermodel
from ensemble_torch.agents.ids import IDS
from ensemble_torch.agents.langevin import Langevin
from ensemble_torch.agents.laplace import Laplace, NeuralUCB
from ensemble_torch.agents.linear import LinearTS, LinUCB
from ensemble_torch.agents.logistic_ts import LogisticTS
from ensemble_torch.agents.model_agent import ModelAgent
from ensemble_torch.agents.neural_linear import NeuralLinear
from ensemble_torch.agents.phe import PHE
from ensemble_torch.agents.sampling import ES, Bootstrap, EnsemblePlusPlus
from ensemble_torch.agents.square_cb import SquareCB

__all__ = [
    "ES",
    "IDS",
    "PHE",
    "UCB1",
    "Agent",
    "Bootstrap",
    "ConjugateTS",
    "EnsemblePlusPlus",
    "EpsilonGreedy",
    "FollowTheLeader",
    "Greedy",
    "Hypermodel",
    "Langevin",
    "Laplace",
    "LinUCB",
    "LinearTS",
    "LogisticTS",
    "ModelAgent",
    "NeuralLinear",
    "NeuralUCB",
    "SquareCB",
    "Uniform",
]
