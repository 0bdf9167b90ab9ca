"""A team that explores at once, with one shared store and a member for each diver.

    python experiments/applications/team.py [--size 14] [--seeds 5] [--rounds 200]

This is seed sampling with an ensemble of value functions (Dimakopoulou, Osband and Van Roy, 2018).
In a round, every diver plays one episode in a copy of the same deep sea, and then all the members
learn from all the episodes. The paper's team also learns within an episode.
"""

from collections.abc import Callable, Sequence

import numpy as np
import reporting
from deep_sea import as_rows, ensemble, learn
from sea import DeepSea

import ensemble_torch as et

MEMBERS = 16
GRADIENT_STEPS = 8  # In each round, whatever the team's size.

Plan = Callable[[np.random.Generator, int, int], np.ndarray]
"""From a generator, steps and divers to (steps, divers): the members to follow in one round."""


def own_member(random: np.random.Generator, steps: int, divers: int) -> np.ndarray:
    """Each diver is dealt a different member, while they last, and keeps it to the bottom."""
    return np.tile(np.resize(random.permutation(MEMBERS), divers), (steps, 1))


def one_member(random: np.random.Generator, steps: int, divers: int) -> np.ndarray:
    """The divers commit to a plan, but it is the same plan."""
    return np.full((steps, divers), random.integers(MEMBERS))


def redrawn(random: np.random.Generator, steps: int, divers: int) -> np.ndarray:
    """The divers differ, but none follows a plan through."""
    return random.integers(MEMBERS, size=(steps, divers))


PLANS: dict[str, Plan] = {"own-member": own_member, "one-member": one_member, "redrawn": redrawn}


def play_round(agent: et.EnsembleSampling, seas: Sequence[DeepSea], plan: np.ndarray) -> bool:
    """Follows the (steps, divers) members, learns, and says whether anyone found the treasure."""
    states = [sea.reset()[0] for sea in seas]
    transitions, found = [], False
    for members in plan:
        actions = agent.act(as_rows(states), member=members).action.tolist()
        for diver, (sea, action) in enumerate(zip(seas, actions, strict=True)):
            following, reward, terminated, _, info = sea.step(action)
            transitions.append((states[diver], action, reward, following, terminated))
            states[diver] = following
            found |= info.get("is_success", False)
    learn(agent, transitions)
    return found


def search(plan: Plan, size: int, divers: int, seed: int, limit: int) -> float:
    """The first round in which a diver finds the treasure, or infinity if it is beyond `limit`."""
    seas = [DeepSea(size, layout=seed) for _ in range(divers)]
    agent = ensemble(seas[0], seed, MEMBERS, divers, GRADIENT_STEPS)
    random = np.random.default_rng([seed, 1])  # Not the stream that shuffled the sea's actions.
    for number in range(1, limit + 1):
        if play_round(agent, seas, plan(random, size, divers)):
            return number
    return np.inf


def main(arguments: Sequence[str] | None = None) -> None:
    parser = reporting.make_parser(__doc__, "team")
    parser.add_argument("--size", type=reporting.count, default=10, help="of the sea")
    parser.add_argument("--teams", type=reporting.count, nargs="+", default=[1, 4, 16])
    parser.add_argument("--seeds", type=reporting.count, default=5, help="how many")
    parser.add_argument("--rounds", type=reporting.count, default=100, help="the limit")
    flags = parser.parse_args(arguments)
    seeds = range(flags.seed, flags.seed + flags.seeds)

    figure, (axes,) = reporting.make_figure("Divers", "Rounds until the treasure is found")
    print(f"A search that fails counts as {flags.rounds} rounds.\n")
    reporting.print_row("Plan", "Divers", "Seeds that found it", "Rounds")
    for name, plan in PLANS.items():
        means, errors = [], []
        for divers in flags.teams:
            rounds = np.array([search(plan, flags.size, divers, s, flags.rounds) for s in seeds])
            found_by = (rounds[:, None] <= np.arange(1, flags.rounds + 1)).mean(0)
            reporting.write_chart(flags.out / f"{name}/{divers}", "found_share", found_by)
            count = f"{np.isfinite(rounds).sum()} of {flags.seeds}"
            rounds = rounds.clip(max=flags.rounds)
            reporting.print_row(name, divers, count, reporting.mean_and_error(rounds))
            means.append(rounds.mean())
            errors.append(reporting.standard_error(rounds))
        axes.errorbar(flags.teams, means, errors, marker="o", capsize=3, label=name)
    axes.axhline(flags.rounds, linestyle=":", color="gray", label="limit")
    axes.set(xscale="log", ylim=(0, None))
    axes.set_xticks(flags.teams, map(str, flags.teams))
    axes.minorticks_off()
    reporting.save_figure(figure, flags.out)


if __name__ == "__main__":
    main()
