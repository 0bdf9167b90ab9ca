"""How scores become actions, for many runs at once."""

from ensemble_torch.agents.arms import UCB1, ConjugateTS, FollowTheLeader
from ensemble_torch.agents.base import Agent
from ensemble_torch.agents.greedy import EpsilonGreedy, Greedy, Uniform
from ensemble_torch.agents.linear import LinearTS, LinUCB
from ensemble_torch.agents.modelled import ModelAgent
from ensemble_torch.agents.sampling import ES, EnsemblePlusPlus

__all__ = [
    "ES",
    "UCB1",
    "Agent",
    "ConjugateTS",
    "EnsemblePlusPlus",
    "EpsilonGreedy",
    "FollowTheLeader",
    "Greedy",
    "LinUCB",
    "LinearTS",
    "ModelAgent",
    "Uniform",
]
