"""From an observation to an agent's choices and their exact probabilities."""

import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from numpy import vdot
from numpy.random import Generator
from torch import Tensor

from ensemble_torch._arrays import Array, as_array
from ensemble_torch._kinds import acts_as
from ensemble_torch.agents import ES, Agent, choice, levels
from ensemble_torch.model.building import MEMBERS
from ensemble_torch.online.observation import ROUNDING, Observation, finite_scores
from ensemble_torch.storage.state import Stateful

_CHUNK = 2**18  # Scores that are found at once, which bounds the memory.
_POOL = 4000  # Candidates that are scored at once. At a power of two, the cache would thrash.
_FEW = 2**14  # Numbers in an x for which NumPy is quicker than torch.


class Chooser(Stateful):
    """Plays one of an agent's equally likely samples of its scores, of which there may be `draws`.

    Copies of an agent often serve while the original only learns and saves. The original's random
    streams would then stand still, and every copy would repeat the same draws. So the streams jump
    when rewards have come that do not answer the latest decisions. Unless the user gave a seed,
    they also jump at random in each copy, whether it was loaded, unpickled or forked.
    """

    _saved = {"rewards": "rewards", "in_turn": "in_turn", "evaluation_stream": "evaluation"}
    _saved |= {"is_seeded": "is_seeded"}
    transient = ("process",)

    def __init__(self, agent: Agent, draws: int, is_seeded: bool) -> None:
        self.agent, self.draws, self.is_seeded = agent, draws, is_seeded
        self.process: int | None = os.getpid()
        """The one to which the streams belong."""
        self.evaluation = agent.streams.open("evaluation")
        self.rewards = 0
        """How many the agent has learned."""
        self.in_turn = 0, 0
        """`rewards` at the latest decisions, and as it would be once those are all answered."""
        self.latest: Array | None = None
        """The x of the latest decision."""
        self.has_members = agent.shortcut("batch_samples").__func__ is ES.batch_samples
        self.is_ensemble = acts_as(agent) is ES
        self.takes_arrays = self.is_ensemble and cast(ES, agent).model.takes_arrays

    def restored(self) -> None:
        self.process = None

    def reseed(self, key: int) -> None:
        """Moves the streams that make choices to unrelated sequences, which depend on `key`."""
        for stream in (self.agent.random, self.agent.ties, self.evaluation):
            stream.jump(key)

    def choose(self, seen: Observation, k: int, exploit: bool) -> list[Array]:
        """Chooses the best k actions for each row of a batch.

        Returns:
            The (batch, k) actions, their probabilities, and the (batch,) samples that were played.
            If members take turns, every place has its own sample, and those are (batch, k).
        """
        each = seen.in_turns
        if not seen.rows:
            none = np.empty((0, k), int)
            return [none, none.astype(float), none if each else none[:, 0]]
        self._own_the_streams()
        agent, chunks, by_levels = self.agent, [], self._uses_levels(seen, exploit)
        rule = _take_turns if each else _rank_levels if by_levels else rank
        epsilon = 0.0 if exploit else agent.total_exploration()
        random, ties = (self.evaluation,) * 2 if exploit else (agent.random, agent.ties)
        if not exploit:
            self._begin(seen.rows * k)
        elif self.rewards not in self.in_turn:
            self.evaluation.jump(self.rewards)
        for chunk in self._chunks(seen):
            samples = self.samples(chunk, exploit, by_levels)
            draws = random.numpy.random((chunk.rows, k, 2) if each else (chunk.rows, 2))
            chunks.append(rule(samples, chunk, k, draws, epsilon, ties.numpy))
        return [np.concatenate(column) for column in zip(*chunks, strict=True)]

    def choose_one(self, seen: Observation) -> tuple[int, float, int]:
        """Does `choose` for one row and one place, which needs no ranking unless scores tie."""
        self._own_the_streams()
        self._begin(1)
        by_levels, epsilon = self._uses_levels(seen, False), self.agent.total_exploration()
        samples = self.samples(seen, False, by_levels)
        uniform, ties = self.agent.random.numpy.random, self.agent.ties
        turn, exploring = uniform(), uniform()
        size = 0.0 if seen.candidates is None else math.sqrt(vdot(samples, samples) / samples.size)
        is_plain = not (epsilon or by_levels) and seen.members is None and size < math.inf
        scores = seen.masked(samples)[0]
        if is_plain and (best := choice.clear_favourites(scores, ROUNDING * size)) is not None:
            ties.numpy.random()  # A batch would draw it.
            votes = best.tolist()
            action = votes[member := int(turn * len(votes))]
            return action, votes.count(action) / len(votes), member
        draws = np.array([[turn, exploring]])
        rule = _rank_levels if by_levels else rank
        ranking, chances, members = rule(samples, seen, 1, draws, epsilon, ties.numpy)
        return ranking.item(), chances.item(), members.item()

    def law(self, seen: Observation, exploit: bool) -> Array:
        """Returns each action's chance in the next `choose`, as (batch, actions)."""
        self._own_the_streams()
        laws, by_levels = [np.empty((0, self._actions(seen)))], self._uses_levels(seen, exploit)
        epsilon = 0.0 if exploit else self.agent.total_exploration()
        with self._looking():
            if self.rewards not in self.in_turn:
                self.agent.random.jump(self.rewards)
            for chunk in self._chunks(seen):
                samples = _eligible(self.samples(chunk, exploit, by_levels), chunk)
                share = levels.law(samples) if by_levels else choice.vote_share(samples)
                is_allowed = samples[:, 0] > -math.inf
                laws.append(choice.with_exploration(share, epsilon, samples) * is_allowed)
                self.agent.random.numpy.random((chunk.rows * (not exploit), 2))  # As `choose` does.
        return np.concatenate(laws)

    def outputs(self, seen: Observation) -> Array:
        """Returns an ensemble's (batch, members, actions) outputs, at their full spread."""
        assert isinstance(self.agent, ES)
        parts = [np.empty((0, self.agent.members, self._actions(seen)), np.float32)]
        for chunk in self._chunks(seen):
            each = (self.agent.batch_outputs(self.handed(part.x)) for part in chunk.slices(_POOL))
            outputs = np.concatenate([as_array(part)[0] for part in each], 2)
            parts.append(chunk.comparable(finite_scores(outputs, allow_infinite=False)))
        return np.concatenate(parts)

    def samples(self, seen: Observation, exploit: bool, by_levels: bool) -> Array:
        """Returns (batch, samples, actions) equally likely scores, the levels' or the estimates."""
        # Members score each candidate by itself, so a large pool is never in memory as a whole.
        if self.has_members and seen.candidates is not None and seen.candidates.shape[1] > _POOL:
            return np.concatenate([self.samples(p, exploit, False) for p in seen.slices(_POOL)], 2)
        agent, x = self.agent, seen.x
        self.show(x)
        scores: Any
        if exploit:
            with self._looking():
                scores = agent.batch_estimates(self.tensor(x[None]), self.draws).unsqueeze(2)
        elif by_levels:
            scores = agent.level_scores(self.handed(x))  # type: ignore[attr-defined]
        else:
            scores = agent.shortcut("batch_samples")(self.handed(x), self.draws)
        samples = as_array(scores)[0]
        if samples.ndim != 3 or samples.shape[2] != agent.task.actions:
            raise ValueError(f"the agent's scores must be (runs, {agent.task.actions})")
        self.latest = x[-1]
        # An infinite score is how UCB1 asks for an arm, but in an ensemble it is an overflow.
        samples = finite_scores(samples, allow_infinite=not self.is_ensemble)
        return samples if seen.offsets is None else samples + seen.offsets[:, None]

    def show(self, x: Array) -> None:
        """Tells the agent the number of candidates in x, which may differ at each call."""
        task = self.agent.task
        if task.candidates and task.actions != x.shape[1]:
            self.agent.task = replace(task, actions=x.shape[1])

    def handed(self, batch: Array) -> Any:
        """Converts a batch to what the agent takes, with a first axis for its one run."""
        suits_numpy = self.takes_arrays and len(batch) == 1 and batch.size <= _FEW
        return batch[None] if suits_numpy else self.tensor(batch[None])

    def tensor(self, array: Array) -> Tensor:
        """Converts an array to a tensor on the agent's device."""
        tensor, device = torch.from_numpy(array), self.agent.device
        return tensor if device.type == "cpu" else tensor.to(device)

    def _uses_levels(self, seen: Observation, exploit: bool) -> bool:
        is_free = self.has_members and not (exploit or seen.in_turns) and seen.members is None
        return is_free and self.agent.uses_levels()  # type: ignore[attr-defined]

    def _own_the_streams(self) -> None:
        if not self.is_seeded and self.process != os.getpid():
            self.process = os.getpid()
            self.reseed(secrets.randbits(128))

    def _actions(self, seen: Observation) -> int:
        return self.agent.task.actions if seen.candidates is None else seen.candidates.shape[1]

    def _begin(self, choices: int) -> None:
        if self.rewards not in self.in_turn:
            self.reseed(self.rewards)
        waiting = self.in_turn[1] - self.rewards if self.rewards == self.in_turn[0] else 0
        self.in_turn = self.rewards, self.rewards + waiting + choices

    def _chunks(self, seen: Observation) -> Iterator[Observation]:
        samples = self.agent.members if isinstance(self.agent, ES) else self.draws
        return seen.chunks(max(1, _CHUNK // (self._actions(seen) * samples)))

    @contextmanager
    def _looking(self) -> Iterator[None]:
        """Takes back the agent's draws, so that a look changes no later choice."""
        position, latest = self.agent.random.position(), self.latest
        try:
            yield
        finally:
            self.agent.random.rewind(position)
            self.latest = latest


def _eligible(samples: Array, seen: Observation) -> Array:
    """Returns the samples that may be played: all of them, or the one that the caller holds."""
    if seen.members is not None:
        samples = samples[np.arange(seen.rows), seen.members, None]
    return seen.comparable(samples)


def _take_turns(
    samples: Array, seen: Observation, k: int, draws: Array, epsilon: float, ties: Generator
) -> tuple[Array, Array, Array]:
    """Ranks as `rank` does, but draws a sample for each place, from two `draws` for each."""
    turns = (draws[..., 0] * samples.shape[1]).astype(int)
    draws = np.stack([draws[..., 1], ties.random((seen.rows, k))], 2)
    rows = zip(seen.comparable(samples), turns, draws, strict=True)
    actions, chances = zip(*(choice.in_turns(*row, epsilon) for row in rows), strict=True)
    return np.array(actions), np.array(chances), turns


def _rank_levels(
    scores: Array, seen: Observation, k: int, draws: Array, epsilon: float, ties: Generator
) -> tuple[Array, Array, Array]:
    """Ranks as `rank` does, on the scores of each arm's levels. The member named is arbitrary."""
    scores, arms = seen.masked(scores), scores.shape[2]
    uniform, exploring = ties.random((seen.rows, k + arms)), draws[:, 1:] < epsilon
    own = scores[np.arange(seen.rows)[:, None], levels.draw(uniform[:, k:]), np.arange(arms)]
    own = choice.explore(own, exploring) if epsilon else own
    ranking = choice.ranking(own, uniform[:, :k] * exploring)
    share = levels.place_share(scores, ranking)
    share = choice.with_exploration(share, epsilon, scores) if epsilon else share
    return ranking, share, (draws[:, 0] * MEMBERS).astype(int)


def rank(
    samples: Array, seen: Observation, k: int, draws: Array, epsilon: float, ties: Generator
) -> tuple[Array, Array, Array]:
    """Returns the (batch, k) best actions, their probabilities, and the (batch,) samples played.

    Each row's two uniform `draws` pick the sample, and say whether to explore.
    """
    samples = _eligible(samples, seen)
    played = (draws[:, 0] * samples.shape[1]).astype(int)
    own = samples[np.arange(seen.rows), played]
    own = choice.explore(own, draws[:, 1:] < epsilon) if epsilon else own
    ranking = choice.ranking(own, ties.random((seen.rows, k)))
    members = played if seen.members is None else seen.members
    return ranking, choice.place_share(samples, ranking, epsilon), members
