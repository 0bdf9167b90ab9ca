"""Deep exploration: an ensemble of value functions, with one member held for each episode.

    python experiments/applications/deep_sea.py [--sizes 10 14 20 30] [--seeds 5] [--episodes 10000]

The method is after that of Osband, Aslanides and Cassirer (2018) in bsuite, but has no target
network. It plays against ε-greedy on the same network, with ε = 0.05 and unperturbed rewards.
As in bsuite, a sea is solved when under 0.8 of the episodes so far have left the rewarding path.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import reporting
import torch
from sea import DeepSea
from torch import Tensor

import ensemble_torch as et

DISCOUNT = 0.99
SOLVED_BELOW = 0.8  # bsuite's bar for the share of episodes that left the rewarding path.
ONE_NETWORK = {"members": 1, "perturbation_scale": 0, "exploration_floor": 0.05}
AGENTS: dict[str, dict[str, Any]] = {
    "ensemble": {},
    # Small first weights leave next to no prior network. A full one is itself a way to explore.
    "epsilon-greedy": ONE_NETWORK | {"prior_scale": 0.1},
    "epsilon-greedy-prior": ONE_NETWORK,
}


class TemporalDifference(et.heads.Head):
    """Q(s, a) − γ max Q(s′, ·) for a row x = (s, s′, γ). With γ = 0 the output is Q(s, ·).

    Fitting this to the reward is Q-learning in which each member has a target of its own, so the
    library's loss, replay and perturbations need no change. Q is a trained network plus a prior
    network. Both take one-hot states, so a first layer is a table with a row for each state.
    """

    def __init__(self, states: int, actions: int, units: int = 8) -> None:
        super().__init__(features=3, arms=actions)
        self.states, self.units = states, units

    def priors(self) -> dict[str, et.Gaussian]:
        hidden = et.Gaussian(torch.zeros(self.states, self.units), 0.5)
        output = et.Gaussian(torch.zeros(self.units, self.outputs), 0.3)
        return {"hidden": hidden, "output": output, "prior_hidden": hidden, "prior_output": output}

    def forward(self, weights: et.heads.Weights, x: Tensor) -> Tensor:
        """(1, members, rows, actions) from the (1, rows, 3) transitions of one run."""
        # Weights that get no gradient from the data stay at their anchors, which are prior draws.
        prior = weights["prior_hidden"].detach().tanh() @ weights["prior_output"].detach()
        values = weights["hidden"].tanh() @ weights["output"] + prior
        values = values[0].transpose(0, 1).contiguous()  # (states, members, actions)
        state, following, discount = x[0].T
        future = values.detach().amax(2, keepdim=True).index_select(0, following.long())
        differences = values.index_select(0, state.long()) - discount[:, None, None] * future
        return differences.transpose(0, 1)[None]


def ensemble(
    sea: DeepSea, seed: int, members: int = 10, divers: int = 1, steps: int = 2, **settings: Any
) -> et.EnsembleSampling:
    """An agent that takes `steps` gradient steps once all its `divers` have ended an episode."""
    head = TemporalDifference(sea.states, sea.actions)
    # The targets keep moving, so the learning rate must not decay.
    solver = et.solvers.Adam(0.03, 2048, steps, interval=divers * sea.size, decay=False)
    return et.EnsembleSampling(head, members, noise_std=0.01, solver=solver, seed=seed, **settings)


def as_rows(states: Sequence[int]) -> np.ndarray:
    """(rows, 3): the x for which the head gives these states' values."""
    return np.pad(np.array(states)[:, None], [(0, 0), (0, 2)])


def learn(agent: et.EnsembleSampling, transitions: Sequence[tuple]) -> None:
    """Takes in tuples of a state, an action, a reward, the next state and whether it is the end."""
    state, action, reward, following, terminated = np.array(transitions).T
    x = np.stack([state, following, DISCOUNT * (1 - terminated)], 1)
    agent.observe(x, action.astype(int), reward)


def play_episode(agent: et.EnsembleSampling, sea: DeepSea) -> bool:
    """Follows one random member, learns, and says whether it found the treasure."""
    state, _ = sea.reset()
    member = agent.act(as_rows([state])[0]).member
    # Nothing is learned within an episode, so one call can decide for every state.
    policy = agent.act(as_rows(range(sea.states)), member=member).action.tolist()
    transitions, done = [], False
    while not done:
        following, reward, terminated, truncated, info = sea.step(policy[state])
        transitions.append((state, policy[state], reward, following, terminated))
        state, done = following, terminated or truncated
    learn(agent, transitions)
    return info["is_success"]


def solve(agent: et.EnsembleSampling, sea: DeepSea, limit: int) -> list[float]:
    """The share of failed episodes after each one, until it is below the bar or cannot be."""
    shares, failures = [], 0
    for episode in range(1, limit + 1):
        failures += not play_episode(agent, sea)
        shares.append(failures / episode)
        if shares[-1] < SOLVED_BELOW or failures / limit >= SOLVED_BELOW:
            break
    return shares


def main(arguments: Sequence[str] | None = None) -> None:
    parser = reporting.make_parser(__doc__, "deep_sea")
    parser.add_argument("--sizes", type=reporting.count, nargs="+", default=[6, 10, 14])
    parser.add_argument("--seeds", type=reporting.count, default=3, help="how many")
    parser.add_argument("--episodes", type=reporting.count, default=1000, help="the limit")
    parser.add_argument("--agents", choices=AGENTS, nargs="+", default=list(AGENTS))
    flags = parser.parse_args(arguments)

    figure, (axes,) = reporting.make_figure("Size N", "Episodes until solved (×: not solved)")
    reporting.print_row("Agent", "Size", "Seeds solved", "Episodes if solved")
    for name in flags.agents:
        solved, unsolved = [], []
        for size in flags.sizes:
            lengths = []
            for seed in range(flags.seed, flags.seed + flags.seeds):
                sea = DeepSea(size, layout=seed)
                shares = solve(ensemble(sea, seed, **AGENTS[name]), sea, flags.episodes)
                reporting.write_chart(flags.out / f"{name}/{size}/{seed}", "failed_share", shares)
                if shares[-1] < SOLVED_BELOW:
                    lengths.append(len(shares))
                else:
                    unsolved.append(size)
            solved += [(size, length) for length in lengths]
            count = f"{len(lengths)} of {flags.seeds}"
            reporting.print_row(name, size, count, reporting.mean_and_error(lengths))
        (dots,) = axes.plot(*np.reshape(solved, (-1, 2)).T, "o", alpha=0.6, label=name)
        axes.plot(unsolved, [flags.episodes] * len(unsolved), "x", color=dots.get_color())
    axes.plot(flags.sizes, 2.0 ** np.array(flags.sizes), "--", color="gray", label="$2^N$")
    axes.set(yscale="log", ylim=(0.8, 30 * flags.episodes), xticks=flags.sizes)
    reporting.save_figure(figure, flags.out)


if __name__ == "__main__":
    main()
