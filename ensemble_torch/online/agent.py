"""Any agent, in one stream of decisions."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds, _locks, _modes
from ensemble_torch._arrays import Array
from ensemble_torch.agents import ES, Agent, ModelAgent
from ensemble_torch.agents.arms import ArmsAgent
from ensemble_torch.data import Task
from ensemble_torch.online import datasets, description, labels, saving
from ensemble_torch.online.chooser import Chooser
from ensemble_torch.online.decision import Decision
from ensemble_torch.online.guards import exclusive, learning, reading
from ensemble_torch.online.inputs import Inputs, Log, split_frame
from ensemble_torch.online.observation import Observation
from ensemble_torch.online.teacher import Teacher
from ensemble_torch.storage import files, state
from ensemble_torch.streams import Streams

if TYPE_CHECKING:
    from ensemble_torch.tables.encoding import TableEncoding


class OnlineAgent(state.Stateful):
    """Serves a copy of one of `ensemble_torch.agents`, or of your own, and checks all its input.

    x is (features,) with `arms`, and (actions, features) without. One more leading axis makes a
    batch. Bad input raises ValueError and leaves the agent as it was. Threads may share an agent.

    Args:
        agent: the policy.
        features, arms: the problem's shape. `arms` is a count or a list of names.
        seed: fixes all the agent's random draws. Without one, even its copies choose independently.
        device: where the agent's tensors live.
        draws: how many times an agent with random scores draws them for each decision. One of
            those draws is played, so the action's share of their votes is its exact probability.
        family: for the agents of independent arms, the rewards' family, by name or as a table.
        exploration_floor: the chance of choosing uniformly among the allowed actions.
        encoding: turns DataFrames and dicts given as x into features; it is saved with the agent.
        context: the number of features in a context that comes together with candidates.
    """

    _saved = {
        "agent": "_agent",
        "exploration_floor": "exploration_floor",
        "inputs": "input_parser",
        "chooser": "chooser",
        "health": "_teacher.health",
    }
    _open_to_users = True
    _builds_its_agent = False
    transient: ClassVar[tuple[str, ...]] = ("listeners", "encoding", "_template", "_shape")
    transient += ("_built", "_teacher", "_lock", "_learner_lock")

    @_modes.on_the_cpu()
    def __init__(
        self,
        agent: Agent,
        features: int,
        arms: int | Sequence[Any] | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
        *,
        draws: int = 100,
        family: _kinds.Spec = "bernoulli",
        exploration_floor: float = 0.0,
        encoding: "TableEncoding | None" = None,
        context: int = 0,
    ) -> None:
        if not isinstance(agent, Agent):
            raise ValueError(f"agent must be an Agent, such as et.agents.ES(), not {agent!r}")
        entropy: Any = np.random.SeedSequence().entropy if seed is None else seed
        streams = Streams(_checks.whole("seed", entropy, 0), _checks.device(device))
        features, count, names, context = _checks.shape(features, arms, context)
        if encoding is not None and encoding.features != features:
            raise ValueError(f"the encoding gives {encoding.features} features, not {features}")
        encoded = encoding.arms if encoding else None
        if names and encoded and list(map(str, names)) != list(encoded[: len(names)]):
            raise ValueError(f"the arms are {names}, but the encoding's are {list(encoded)}")
        self._shape: dict[str, Any] = {"features": features, "arms": count, "context": context}
        self._shape |= {"family": family, "draws": _checks.whole("draws", draws)}
        self._lock, self._learner_lock = _locks.Lock(), _locks.Lock()
        self._template = copy.deepcopy(agent)
        self._agent = agent._started_copy(self._task(count or 1), 1, streams)
        self.encoding, self.exploration_floor = encoding, exploration_floor
        self.listeners: list[Callable[[Array, Array, Array | None], None]] = []
        """Called after each update with its actions, its rewards, and its weights or None."""
        self.input_parser = Inputs(self._agent, names or encoded)
        self.chooser = Chooser(self._agent, draws, is_seeded=seed is not None)
        self._teacher = Teacher(self.chooser, self.input_parser)
        self._built = state.needs(self._agent)

    def restored(self) -> None:
        if (arms := self.input_parser.arms) and isinstance(self._agent, ES):
            self._agent.retired_arms = len(arms.retired) - arms.freed

    @reading
    def act(
        self,
        x: Any = None,
        mask: Any = None,
        top_k: int | None = None,
        exploit: bool = False,
        *,
        context: Any = None,
        offsets: Any = None,
        member: Any = None,
        keep_candidates: bool = False,
    ) -> Decision:
        """Chooses an action, with a draw of its own for each row of a batch.

        Args:
            x: the context or the candidates. A batch of candidates may be a ragged list.
            mask: true for the allowed actions.
            top_k: asks for that many actions, best first.
            exploit: takes the best by the agent's estimates, with no effect on later choices.
            context: what all the candidates have in common, such as the user.
            offsets: known amounts, in reward units, that are added to the actions' values.
            member: who chooses, in place of a random member; or "each", to draw a member for each
                of the `top_k` places, who takes its best action that is still free.
            keep_candidates: puts the candidates, the mask and the offsets in the decision.
        """
        k = 1 if top_k is None else _checks.whole("top_k", top_k)
        seen = self._observe(x, context, mask, offsets, member, exploit, k)
        chooser, arms = self.chooser, self.input_parser.arms
        self.input_parser.keep_columns()
        columns = self.input_parser.columns or None
        each = seen.in_turns
        if not (seen.batched or top_k or exploit or each or keep_candidates):
            action, chance, member = chooser.choose_one(seen)
            action = int(arms.held[action]) if arms and arms.freed else action
            name = arms.names[action] if arms and arms.names else None
            member = member if chooser.has_members else None
            return Decision(action, chance, seen.row(action), member, name, columns=columns)

        ranking, chances, members = chooser.choose(seen, k, exploit)
        ranking = arms.held[ranking] if arms else ranking
        members = members[:, 0] if each and top_k is None else members
        kept = {"member": members if chooser.has_members and not exploit else None}
        if keep_candidates:
            mask, offsets = seen.mask, seen.offsets
            if arms:  # A mask also says how many arms there were, which `add_arm` may change.
                mask = np.ones((seen.rows, len(arms.held)), bool) if mask is None else mask
                mask, offsets = (p if p is None else arms.spread(p, 0) for p in (mask, offsets))
            kept |= {"candidates": seen.candidates, "mask": mask, "offsets": offsets}
        decision = seen.decision(ranking, chances, top_k and k, kept, columns=columns)
        return replace(decision, arm=arms.named(np.asarray(decision.action))) if arms else decision

    @learning
    def update(
        self, decision: Decision, reward: Any, perturbations: Any = None, *, weight: Any = None
    ) -> None:
        """Learns from a decision's reward.

        Args:
            decision: what `act` returned.
            reward: in the shape of `decision.action`.
            perturbations: (..., members) in reward units, in place of `EnsembleSampling`'s draws.
            weight: how many rows each reward counts as: one number, or one for each reward.
        """
        self._learn(partial(self.input_parser.decided, decision, reward, weight), perturbations)

    @learning
    def observe(
        self,
        x: Any,
        action: Any,
        reward: Any,
        perturbations: Any = None,
        *,
        context: Any = None,
        weight: Any = None,
    ) -> None:
        """Learns from data that did not come from `act`, exactly as `update` would.

        Args:
            x: the context or the candidates, as `act` takes them.
            action: the index or the name of what was played. Without arms it may be None, and
                each row of x is then the candidate that was played.
            reward: one for each action.
            perturbations, weight: as in `update`.
            context: as in `act`.
        """
        self._learn(partial(self._logged, [(x, context, action, reward)], weight), perturbations)

    @learning
    def fit(
        self,
        x: Any,
        actions: Any = None,
        rewards: Any = None,
        *,
        context: Any = None,
        weight: Any = None,
    ) -> Self:
        """Warm-starts from a batch of observations, and trains to convergence.

        If x is a DataFrame, `actions`, `rewards` and `weight` may name its columns. x may also be a
        `Dataset` or a `DataLoader` of (x, action, reward), or of (x, context, action, reward).
        Without arms, the actions may be None or left out: each row of x is then the candidate that
        was played.
        """
        is_column = isinstance(actions, str)
        if actions is None and rewards is None and context is None:
            batches = datasets.batches(x, bool(self.input_parser.context))
        else:
            x, actions, rewards, weight = split_frame(x, actions, rewards, weight)
            batches = [(x, context, actions, rewards)]
        self._learn(partial(self._logged, batches, weight, is_column), None, converge=True)
        return self

    @reading
    def probabilities(
        self,
        x: Any = None,
        mask: Any = None,
        exploit: bool = False,
        *,
        context: Any = None,
        offsets: Any = None,
        member: Any = None,
    ) -> Tensor:
        """Computes each action's exact chance in the next `act` with these arguments.

        Returns:
            An (actions,) tensor in float64, after any batch axis.
        """
        seen = self._observe(x, context, mask, offsets, member, exploit)
        law = self.chooser.law(seen, exploit)
        law = self.input_parser.arms.spread(law, 0) if self.input_parser.arms else law
        return self.chooser.tensor(law if seen.batched else law[0])

    @exclusive
    def retire_arm(self, arm: Any) -> None:
        """Stops choosing an arm. It keeps its index, and late rewards for it are still taken."""
        if (arms := self.input_parser.arms) is None:
            raise ValueError("this agent has no arms: leave a candidate out of x instead")
        arms.retire(arms.find("arm", arm))
        self.restored()

    @learning
    def save(self, path: files.Place) -> None:
        """Writes all that `ensemble_torch.load` needs to go on, to a path or a binary file."""
        with self._lock.mutex:
            self._teacher.look_for_change()
            state.capture(self._agent, self._built)
            saved = state.capture(self)
        online = None if self._builds_its_agent else self._shape
        saving.write(path, self._agent, online, self.encoding, saved)

    @reading
    def diagnostics(self) -> dict[str, float]:
        """Returns the counts of rewards learned, and the agent's figures on its latest decision."""
        agent, chooser, arms = self._agent, self.chooser, self.input_parser.arms
        figures = agent.model_figures() if isinstance(agent, ModelAgent) else {}
        if chooser.latest is not None:
            chooser.show(chooser.latest[None])
            figures = agent.diagnostics(chooser.tensor(chooser.latest[None]))
        inside, checked = self._teacher.health.covered
        if checked and isinstance(agent, ModelAgent) and agent.model.loss.likelihood.squared_error:
            figures["predictive_coverage"] = torch.tensor(inside / checked)
        counts = zip(arms.labels, arms.rewards, strict=True) if arms else ()
        return {
            **{name: float(figure) for name, figure in figures.items()},
            "rewards": chooser.rewards,
            **{f"rewards/{name}": count for name, count in counts},
        }

    @property
    def features(self) -> int:
        """The number of features in a row of x."""
        return self.input_parser.features

    @property
    def arms(self) -> int | None:
        """The number of arms that there have ever been, or None for candidates."""
        return len(self.input_parser.arms.rewards) if self.input_parser.arms else None

    @property
    def arm_names(self) -> tuple[Any, ...] | None:
        """The arms' names, or None if they have only their indices."""
        arms = self.input_parser.arms
        return tuple(arms.names) if arms and arms.names else None

    @property
    def exploration_floor(self) -> float:
        """The chance of choosing uniformly among the allowed actions. It can be set."""
        return self._agent.uniform_floor

    @exploration_floor.setter
    def exploration_floor(self, value: float) -> None:
        with self._lock.mutex:
            self._agent.uniform_floor = _checks.number("exploration_floor", value, 0, 1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(description.parts(self._agent, self.arms))})"

    @exclusive
    def __getstate__(self) -> dict[str, Any]:
        """Copies the state, because torch would share the tensors' memory with another process."""
        return copy.deepcopy(vars(self), {id(self): self})

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if torch.is_inference_mode_enabled():
            with _modes.on_the_cpu():
                attributes = copy.deepcopy(attributes, {id(self): self})
        super().__setstate__(attributes)

    def _task(self, actions: int) -> Task:
        shape, conjugate = self._shape, None
        if shape["arms"] and isinstance(self._template, ArmsAgent):
            kind, known = _kinds.split(shape["family"])
            conjugate = {"kind": kind, **known}
        width, context = shape["features"] + shape["context"], shape["context"]
        return Task(width, actions, not shape["arms"], conjugate=conjugate, context=context)

    def _fresh_agent(self, task: Task) -> Agent:
        """Builds an agent for a simulation. Like this one, it is not told the true model."""
        features, arms = self._agent.task.features, self._shape["arms"]
        if arms != task.arms or features not in (task.features, 0):
            raise ValueError(
                f"this task needs features={task.features} and arms={task.arms}, but the agent "
                f"was built with features={features} and arms={arms}"
            )
        agent = copy.copy(self._template)
        agent.uniform_floor, agent.own_task = self.exploration_floor, self._task(task.actions)
        return agent

    def _started_copy(self, task: Task, runs: int, streams: Streams) -> Agent:
        return self._fresh_agent(task)._started_copy(task, runs, streams)

    def _observe(
        self, x: Any, context: Any, mask: Any, offsets: Any, member: Any, exploit: bool, k: int = 1
    ) -> Observation:
        in_turns = isinstance(member, str)
        if member is not None:
            if exploit or not self.chooser.has_members:
                raise ValueError("member= needs an ensemble that plays one member, and no exploit")
            if in_turns:
                _checks.choice("member", member, ["each"])
                member = None
            else:
                member = _checks.indices("member", member, cast(ModelAgent, self._agent).members)
        if offsets is not None and not exploit and not self._agent.scores_are_values:
            raise ValueError("this agent's scores are not values, so it takes no offsets")
        seen = self.input_parser.observation(x, context, self.encoding)
        seen = seen._replace(in_turns=True) if in_turns else seen
        return self.input_parser.restrict(seen, x, mask, offsets, member, k)

    def _logged(self, batches: list[Any], weight: Any, prefer_names: bool = False) -> Log:
        """Checks and joins batches of (x, context, actions, rewards)."""
        logs = [self.input_parser.logged(batch, self.encoding, prefer_names) for batch in batches]
        played, actions, rewards = map(np.concatenate, zip(*logs, strict=True))
        weights = self.input_parser.weights(weight, rewards.shape, labels.index_of(batches[0][0]))
        return Log(played, actions, rewards, weights)

    def _learn(self, read: Callable[[], Log], perturbations: Any, converge: bool = False) -> None:
        """Learns the log that `read` returns. Other threads wait only at the start and the end."""
        teacher = self._teacher
        with self._lock.mutex:
            log = read()
            if perturbations is not None:
                log = log._replace(perturbations=self._unit_noise(perturbations, len(log.rewards)))
            log = log if log.weights is None else teacher.weighed(log)
            rest = teacher.begin(log, converge)
        if rest:
            try:
                rest()
            finally:
                with self._lock.mutex:
                    teacher.agent.model.publish()
        with self._lock.mutex:
            teacher.finish(log, converge)
        for listener in self.listeners if len(log.rewards) and not converge else ():
            listener(log.actions, log.rewards, log.weights)

    def _unit_noise(self, perturbations: Any, rows: int) -> Array:
        """Returns the caller's (rows, members) perturbations in units of the noise."""
        raise ValueError("only EnsembleSampling can be given its perturbations")
