"""Any agent, in one stream of decisions."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch._arrays import Array
from ensemble_torch.agents import ES, Agent, ModelAgent, choice
from ensemble_torch.agents.arms import ArmsAgent
from ensemble_torch.data import Task
from ensemble_torch.online import inputs, saving
from ensemble_torch.online.decision import Decision
from ensemble_torch.online.health import Health
from ensemble_torch.online.inputs import Observation
from ensemble_torch.storage import files, state
from ensemble_torch.streams import Streams

if TYPE_CHECKING:
    from ensemble_torch.tables.encoding import TableEncoding


class OnlineAgent(state.Stateful):
    """A copy of one of `ensemble_torch.agents`, or of your own, with checked inputs and decisions.

    x is (features,) with `arms`, and (actions, features) without. One more leading axis makes a
    batch. Bad input raises ValueError and leaves the agent as it was.

    Args:
        agent: the policy.
        features, arms: the problem's shape.
        seed: fixes all the agent's random draws. By default, a fresh one.
        device: where the agent's tensors live.
        draws: how many times an agent with random scores draws them for each decision. One of
            those draws is played, so the action's share of their votes is its exact probability.
        family: for the agents of independent arms, the rewards' family, by name or as a table.
        exploration_floor: the chance of choosing uniformly among the allowed actions.
        encoding: turns DataFrames and dicts given as x into features; it is saved with the agent.
    """

    _saved = {
        "agent": "_agent",
        "exploration_floor": "exploration_floor",
        "evaluation_stream": "_evaluation",
        "retired_arms": "_retired",
        "rewards": "_rewards",
        "health": "_health",
    }
    _open_to_users = True
    _builds_its_agent = False
    transient = (
        "listeners",
        "encoding",
        "_template",
        "_shape",
        "_inputs",
        "_latest",
        "_built",
        "_takes_arrays",
    )

    def __init__(
        self,
        agent: Agent,
        features: int,
        arms: int | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
        *,
        draws: int = 100,
        family: _kinds.Spec = "bernoulli",
        exploration_floor: float = 0.0,
        encoding: "TableEncoding | None" = None,
    ) -> None:
        if not isinstance(agent, Agent):
            raise ValueError(f"agent must be an Agent, such as et.agents.ES(), not {agent!r}")
        entropy: Any = np.random.SeedSequence().entropy if seed is None else seed
        streams = Streams(_checks.whole("seed", entropy, 0), _checks.device(device))
        features = _checks.whole("features", features)
        arms = None if arms is None else _checks.whole("arms", arms)
        if encoding is not None and encoding.features != features:
            raise ValueError(f"the encoding gives {encoding.features} features, not {features}")
        self._shape: dict[str, Any] = {"features": features, "arms": arms, "family": family}
        self._shape["draws"] = _checks.whole("draws", draws)
        self._template = copy.deepcopy(agent)
        self._agent = agent._started_copy(self._task(arms or 1), 1, streams)
        self.encoding, self.exploration_floor = encoding, exploration_floor
        self.listeners: list[Callable[[Array, Array], None]] = []
        """Called with the actions and rewards of each update, after it."""
        self._inputs = self._make_inputs()
        self._evaluation = streams.open("evaluation")
        self._retired: list[int] = []
        self._rewards = 0
        self._health = Health()
        self._latest: Array | None = None
        self._takes_arrays = type(self._agent) is ES and self._agent.model.takes_arrays
        self._built = state.needs(self._agent)

    def act(
        self, x: Any, mask: Any = None, top_k: int | None = None, exploit: bool = False
    ) -> Decision:
        """Chooses an action, with a draw of its own for each row of a batch.

        `mask` is true for the allowed actions. `top_k` asks for that many, best first. `exploit`
        takes the best by the agent's estimates, with no exploration and no effect on later choices.
        """
        k = 1 if top_k is None else _checks.whole("top_k", top_k)
        seen, agent = self._observe(x, mask, k), self._agent
        samples, epsilon = (
            self._samples(seen, exploit),
            0.0 if exploit else agent._total_exploration(),
        )
        random, ties = (self._evaluation,) * 2 if exploit else (agent.random, agent.ties)
        draws = random.numpy.random((len(samples), 2))
        self._latest = seen.x[-1]

        if not (seen.batched or top_k or epsilon):
            winners = choice.clear_winners(seen.masked(samples)[0], inputs.ROUNDING)
            if winners is not None:
                votes = winners.tolist()
                action = votes[int(draws[0, 0] * len(votes))]
                played = self._latest if seen.candidates is None else self._latest[action]
                return Decision(action, votes.count(action) / len(votes), played.copy())

        samples = self._comparable(samples, seen)
        own = samples[np.arange(len(samples)), (draws[:, 0] * samples.shape[1]).astype(int)]
        ranking = choice.best_actions(choice.explore(own, draws[:, 1:] < epsilon), k, ties.numpy)
        index = (slice(None) if seen.batched else 0, 0 if top_k is None else slice(None))
        probability = choice.place_share(samples, ranking, epsilon)
        return Decision._of(ranking[index].copy(), probability[index], seen.played(ranking)[index])

    def update(self, decision: Decision, reward: Any, perturbations: Any = None) -> None:
        """Learns from a decision's reward, which has the shape of `decision.action`.

        In `EnsembleSampling`, (..., members) `perturbations` in reward units replace its draws.
        """
        if not isinstance(decision, Decision):
            raise ValueError("update takes the Decision that act returned; for other data, observe")
        x, features = decision.x, self._inputs.features
        if x.shape[-1] != features:
            raise ValueError(f"the decision has {x.shape[-1]} features, not {features}")
        rewards = self._inputs.rewards(reward, x.shape[:-1])
        actions = inputs.indices("action", decision.action, self.arms or 2**53).reshape(-1)
        played = _checks.array("x", x, self._inputs.limit).reshape(-1, features)
        self._learn(played, actions, rewards, perturbations)

    def observe(self, x: Any, action: Any, reward: Any, perturbations: Any = None) -> None:
        """Learns from data that did not come from `act`, exactly as `update` would."""
        self._learn(*self._logged(x, action, reward), perturbations)

    def fit(self, x: Any, actions: Any, rewards: Any) -> Self:
        """Warm-starts from a batch of observations, and trains to convergence.

        If x is a DataFrame, `actions` and `rewards` may name its columns.
        """
        log = self._logged(*inputs.split_frame(x, actions, rewards, self.encoding))
        self._teach(self._rows(*log, None), converge=True)
        self._count(log[2])
        return self

    def probabilities(self, x: Any, mask: Any = None, exploit: bool = False) -> Tensor:
        """(actions,): the exact law of the next `act(x, mask, exploit=exploit)`, in float64."""
        seen = self._observe(x, mask)
        with self._looking():
            samples = self._comparable(self._samples(seen, exploit), seen)
        law = choice.vote_share(samples, 0.0 if exploit else self._agent._total_exploration())
        return self._tensor(law if seen.batched else law[0])

    def retire_arm(self, arm: int) -> None:
        """Stops choosing an arm. It keeps its index, and late rewards for it are still learned."""
        if self.arms is None:
            raise ValueError("this agent has no arms: leave a candidate out of x instead")
        retiring = inputs.indices("arm", arm, self.arms).reshape(-1).tolist()
        self._retired = sorted({*self._retired, *retiring})

    def save(self, path: files.PathLike) -> None:
        """Writes everything that `ensemble_torch.load` needs to go on bit for bit."""
        state.capture(self._agent, self._built)
        online = None if self._builds_its_agent else self._shape
        saving.write(path, self._agent, online, self.encoding, state.capture(self))

    def diagnostics(self) -> dict[str, float]:
        """The agent's figures, some of which are about the latest decision."""
        agent = self._agent
        figures = agent.model.diagnostics() if isinstance(agent, ModelAgent) else {}
        if self._latest is not None:
            self._show_actions(self._latest[None])
            figures = agent.diagnostics(self._tensor(self._latest[None]))
        return {name: float(figure) for name, figure in figures.items()}

    @property
    def features(self) -> int:
        return self._inputs.features

    @property
    def arms(self) -> int | None:
        """How many arms there have ever been, retired ones included."""
        return self._agent.task.arms

    @property
    def exploration_floor(self) -> float:
        return self._agent._exploration_floor

    @exploration_floor.setter
    def exploration_floor(self, value: float) -> None:
        self._agent._exploration_floor = _checks.number("exploration_floor", value, 0, 1)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, because torch would share the tensors' memory with another process."""
        return copy.deepcopy(vars(self), {id(self): self})

    def _task(self, actions: int) -> Task:
        shape, conjugate = self._shape, None
        if shape["arms"] and isinstance(self._template, ArmsAgent):
            kind, known = _kinds.split(shape["family"])
            conjugate = {"kind": kind, **known}
        return Task(shape["features"], actions, not shape["arms"], conjugate=conjugate)

    def _started_copy(self, task: Task, runs: int, streams: Streams) -> Agent:
        """For a simulation. Like this agent, the copy is not told the problem's true model."""
        features, arms = self._shape["features"], self._shape["arms"]
        if (task.features, task.arms) != (features, arms):
            raise ValueError(f"this task needs features={task.features} and arms={task.arms}")
        agent = self._template._started_copy(self._task(task.actions), runs, streams)
        agent._exploration_floor = self.exploration_floor
        return agent

    def _make_inputs(self) -> inputs.Inputs:
        agent, limit = self._agent, 1e30
        shape: tuple[int, ...] = (self._shape["features"],)
        if isinstance(agent, ModelAgent):
            shape = agent.model.head.input_shape
            # Unless the agent rescales them, the squares of inputs and rewards must stay finite.
            limit = 1e15 if agent.model.user_units and agent.model.dtype.itemsize == 4 else limit
        return inputs.Inputs(shape, agent.task.candidates, limit, agent.reward_bounds())

    def _observe(self, x: Any, mask: Any = None, least: int = 1) -> Observation:
        seen = self._inputs.observation(x, self.encoding)
        if mask is None and not self._retired and least == 1:
            return seen
        shape = len(seen.x), self.arms or seen.x.shape[1]
        return seen._replace(mask=inputs.allowed_actions(mask, self._retired, shape, least))

    def _show_actions(self, x: Array) -> None:
        """The number of candidates may differ at each call."""
        task = self._agent.task
        if task.candidates and task.actions != x.shape[1]:
            self._agent.task = replace(task, actions=x.shape[1])

    def _samples(self, seen: Observation, exploit: bool) -> Array:
        """(batch, samples, actions): equally likely scores, or the estimates as one sample."""
        agent, x, count = self._agent, seen.x, self._shape["draws"]
        self._show_actions(x)
        scores: Any
        if exploit:
            with self._looking():
                scores = agent.batch_estimates(self._tensor(x[None]), count).unsqueeze(2)
        else:
            scores = agent.batch_samples(self._handed(x), count)
        samples = (scores if type(scores) is np.ndarray else scores.numpy(force=True))[0]
        if samples.ndim != 3 or samples.shape[2] != agent.task.actions:
            raise ValueError(f"the agent's scores must be (runs, {agent.task.actions})")
        # An infinite score is how UCB1 asks for an arm, but in an ensemble it is an overflow.
        return inputs.finite_scores(samples, allow_infinite=type(agent) is not ES)

    def _comparable(self, samples: Array, seen: Observation) -> Array:
        if seen.candidates is not None:
            samples = samples.copy()
            inputs.equalise_twins(samples, seen.candidates)
        return seen.masked(samples)

    @contextmanager
    def _looking(self) -> Iterator[None]:
        """Takes back the agent's draws, so that a look changes no later choice."""
        position = self._agent.random.position()
        try:
            yield
        finally:
            self._agent.random.rewind(position)

    def _logged(self, x: Any, action: Any, reward: Any) -> tuple[Array, Array, Array]:
        """The (batch, features) rows that were played, and their actions and rewards."""
        seen = self._inputs.observation(x, self.encoding)
        actions = inputs.indices("action", action, self.arms or seen.x.shape[1])
        shape = (len(seen.x),) if seen.batched else ()
        if actions.shape != shape:
            raise ValueError(f"action must have shape {shape}, one for each x, not {actions.shape}")
        played = seen.played(actions.reshape(-1, 1))[:, 0]
        return played, actions.reshape(-1), self._inputs.rewards(reward, shape)

    def _learn(self, played: Array, actions: Array, rewards: Array, perturbations: Any) -> None:
        for piece in Health.pieces(
            self._rows(played, actions, rewards, perturbations), self._rewards
        ):
            self._check_health(*piece[:3])
            self._teach(piece)
            self._count(piece[2])
        for listener in self.listeners:
            listener(actions, rewards)

    def _rows(
        self, played: Array, actions: Array, rewards: Array, perturbations: Any
    ) -> tuple[Array, ...]:
        """All that `_teach` needs of each row."""
        if perturbations is not None:
            raise ValueError("only EnsembleSampling can be given its perturbations")
        return played, actions, rewards

    def _teach(self, rows: tuple[Array, ...], converge: bool = False) -> None:
        teach = self._agent.fit_batch if converge else self._agent.learn_batch
        teach(*[self._tensor(part[None]) for part in rows])

    def _count(self, rewards: Array) -> None:
        self._rewards += len(rewards)
        self._health.note(rewards.tolist())

    def _check_health(self, played: Array, actions: Array, rewards: Array) -> None:
        first, agent = -(self._rewards + 1) % Health.interval, self._agent
        if first >= len(rewards) or not isinstance(agent, ModelAgent):
            return
        due, model = slice(first, None, Health.interval), agent.model
        outputs = model.to_reward(torch.as_tensor(model.outputs(self._handed(played[due]))))
        rows = outputs.numpy(force=True)[0].swapaxes(0, 1)
        for row, action, reward in zip(rows, actions[due], rewards[due].tolist(), strict=True):
            predictions = row[:, action if self.arms else 0]
            self._health.check(predictions, reward, float(model.noise.of_rewards()))

    def _handed(self, batch: Array) -> Any:
        """A batch as the agent takes it, with an axis for the one run."""
        return batch[None] if self._takes_arrays and len(batch) == 1 else self._tensor(batch[None])

    def _tensor(self, array: Array) -> Tensor:
        tensor, device = torch.from_numpy(array), self._agent.device
        return tensor if device.type == "cpu" else tensor.to(device)
