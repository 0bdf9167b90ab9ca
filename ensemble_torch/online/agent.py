"""Any agent, in one stream of decisions."""

import copy
import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds, _modes
from ensemble_torch._arrays import Array, as_array
from ensemble_torch.agents import Agent, ModelAgent
from ensemble_torch.agents.arms import ArmsAgent
from ensemble_torch.data import Task
from ensemble_torch.online import datasets, description, labels, saving
from ensemble_torch.online.arms import Arms
from ensemble_torch.online.chooser import Chooser
from ensemble_torch.online.decision import Decision
from ensemble_torch.online.health import Health
from ensemble_torch.online.inputs import Inputs, split_frame
from ensemble_torch.online.observation import Observation
from ensemble_torch.storage import files, state
from ensemble_torch.streams import Streams

if TYPE_CHECKING:
    from ensemble_torch.tables.encoding import TableEncoding

_Method = TypeVar("_Method", bound=Callable[..., Any])


def exclusive(method: _Method) -> _Method:
    """Lets in one thread at a time, and leaves its torch modes outside."""

    @functools.wraps(method)
    def guarded(self: "OnlineAgent", *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if _modes.are_ordinary():
                return method(self, *args, **kwargs)
            with _modes.on_the_cpu():
                return method(self, *args, **kwargs)

    return cast(_Method, guarded)


class OnlineAgent(state.Stateful):
    """A copy of one of `ensemble_torch.agents`, or of your own, with checked inputs and decisions.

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
        "health": "_health",
    }
    _open_to_users = True
    _builds_its_agent = False
    transient = ("listeners", "encoding", "_template", "_shape", "_built", "_lock")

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
        self._shape: dict[str, Any] = {"features": features, "arms": count, "context": context}
        self._shape |= {"family": family, "draws": _checks.whole("draws", draws)}
        self._lock, self._template = threading.RLock(), copy.deepcopy(agent)
        self._agent = agent._started_copy(self._task(count or 1), 1, streams)
        self.encoding, self.exploration_floor = encoding, exploration_floor
        self.listeners: list[Callable[[Array, Array], None]] = []
        """Called with the actions and rewards of each update, after it."""
        self.input_parser = self._make_inputs(names)
        self.chooser = Chooser(self._agent, draws, is_seeded=seed is not None)
        self._health = Health(self._agent)
        self._built = state.needs(self._agent)

    @exclusive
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
        each = isinstance(member, str)
        if not (seen.batched or top_k or exploit or each or keep_candidates):
            action, chance, member = chooser.choose_one(seen)
            name = arms.names[action] if arms and arms.names else None
            member = member if chooser.has_members else None
            return Decision(action, chance, seen.row(action), member, name, columns=columns)

        ranking, chances, members = chooser.choose(seen, k, exploit, each)
        rows = slice(None) if seen.batched else 0
        index = (rows, 0 if top_k is None else slice(None))
        members = members[:, index[1]] if each else members
        kept = {"member": members if chooser.has_members and not exploit else None}
        if keep_candidates:
            # A mask also says how many arms there were, which `add_arm` may change.
            mask = (
                np.ones((seen.rows, self.arms), bool)
                if self.arms and seen.mask is None
                else seen.mask
            )
            kept |= {"candidates": seen.candidates, "mask": mask, "offsets": seen.offsets}
        return Decision._of(
            ranking[index],
            chances[index],
            seen.played(ranking)[index],
            arm=arms.named(ranking[index]) if arms else None,
            top_k=top_k and k,
            columns=columns,
            **{name: part[rows].copy() for name, part in kept.items() if part is not None},
        )

    @exclusive
    def update(self, decision: Decision, reward: Any, perturbations: Any = None) -> None:
        """Learns from a decision's reward, which has the shape of `decision.action`.

        In `EnsembleSampling`, (..., members) `perturbations` in reward units replace its draws.
        """
        if not isinstance(decision, Decision):
            raise ValueError("update takes the Decision that act returned; for other data, observe")
        features, arms = self._agent.task.features, self.input_parser.arms
        if 0 in decision.x.shape[:-1] and not self.input_parser.rewards(reward, (0,)).size:
            return
        if decision.x.shape[-1] != features:
            raise ValueError(f"the decision has {decision.x.shape[-1]} features, not {features}")
        decision = decision.in_order_of(self.input_parser.columns)
        x = decision.x
        if decision.top_k and x.ndim == 2:
            reward = labels.aligned("reward", reward, decision.arm)
        rewards = self.input_parser.rewards(reward, x.shape[:-1])
        actions = _checks.indices("action", decision.action, len(arms.rewards) if arms else 2**53)
        if decision.arm is not None and arms and arms.named(actions) not in (None, decision.arm):
            raise ValueError("the decision was made by an agent whose arms have other names")
        played = _checks.array("x", x, self.input_parser.limit).reshape(len(rewards), features)
        self._learn(played, actions.ravel(), rewards, perturbations)
        if decision.columns:
            self.input_parser.columns = self.input_parser.columns | decision.columns

    @exclusive
    def observe(
        self, x: Any, action: Any, reward: Any, perturbations: Any = None, *, context: Any = None
    ) -> None:
        """Learns from data that did not come from `act`, exactly as `update` would."""
        log = self.input_parser.logged(
            x, context, action, reward, self.encoding, prefer_names=False
        )
        self._learn(*log, perturbations)
        self.input_parser.keep_columns()

    @exclusive
    def fit(self, x: Any, actions: Any = None, rewards: Any = None, *, context: Any = None) -> Self:
        """Warm-starts from a batch of observations, and trains to convergence.

        If x is a DataFrame, `actions` and `rewards` may name its columns. x may also be a `Dataset`
        or a `DataLoader` of (x, action, reward), or of (x, context, action, reward).
        """
        is_column = isinstance(actions, str)
        if actions is None and rewards is None and context is None:
            batches = datasets.batches(x, bool(self.input_parser.context))
        else:
            x, actions, rewards = split_frame(x, actions, rewards)
            batches = [(x, context, actions, rewards)]
        logs = [self.input_parser.logged(*batch, self.encoding, is_column) for batch in batches]
        played, chosen, paid = map(np.concatenate, zip(*logs, strict=True))
        if not len(paid):
            return self
        self._require_learnable(played, paid)
        log = played, chosen, paid
        self._teach(self._rows(*log, None), converge=True)
        self._count(*log[1:])
        self.input_parser.keep_columns()
        return self

    @exclusive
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
        """(actions,): the exact law of the next `act` with these arguments, in float64."""
        seen = self._observe(x, context, mask, offsets, member, exploit)
        law = self.chooser.law(seen, exploit)
        return self.chooser.tensor(law if seen.batched else law[0])

    @exclusive
    def retire_arm(self, arm: Any) -> None:
        """Stops choosing an arm. It keeps its index, and late rewards for it are still learned."""
        if (arms := self.input_parser.arms) is None:
            raise ValueError("this agent has no arms: leave a candidate out of x instead")
        arms.retired = sorted({*arms.retired, *arms.find("arm", arm).reshape(-1).tolist()})

    @exclusive
    def save(self, path: files.Place) -> None:
        """Writes all that `ensemble_torch.load` needs to go on, to a path or a binary file."""
        state.capture(self._agent, self._built)
        online = None if self._builds_its_agent else self._shape
        saving.write(path, self._agent, online, self.encoding, state.capture(self))

    @exclusive
    def diagnostics(self) -> dict[str, float]:
        """The counts of rewards learned, and the agent's figures, some on the latest decision."""
        agent, chooser, arms = self._agent, self.chooser, self.input_parser.arms
        figures = agent.model_figures() if isinstance(agent, ModelAgent) else {}
        if chooser.latest is not None:
            chooser.show(chooser.latest[None])
            figures = agent.diagnostics(chooser.tensor(chooser.latest[None]))
        inside, checked = self._health.covered
        if checked and isinstance(agent, ModelAgent) and agent.model.likelihood.squared_error:
            figures["predictive_coverage"] = torch.tensor(inside / checked)
        counts = zip(arms.labels, arms.rewards, strict=True) if arms else ()
        return {
            **{name: float(figure) for name, figure in figures.items()},
            "rewards": chooser.rewards,
            **{f"rewards/{name}": count for name, count in counts},
        }

    @property
    def features(self) -> int:
        return self.input_parser.features

    @property
    def arms(self) -> int | None:
        """How many arms there have ever been, retired ones included."""
        return self._agent.task.arms

    @property
    def arm_names(self) -> tuple[Any, ...] | None:
        arms = self.input_parser.arms
        return tuple(arms.names) if arms and arms.names else None

    @property
    def exploration_floor(self) -> float:
        return self._agent.uniform_floor

    @exploration_floor.setter
    def exploration_floor(self, value: float) -> None:
        with self._lock:
            self._agent.uniform_floor = _checks.number("exploration_floor", value, 0, 1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(description.parts(self._agent))})"

    @exclusive
    def __getstate__(self) -> dict[str, Any]:
        """A copy, because torch would share the tensors' memory with another process."""
        return copy.deepcopy(vars(self) | {"_lock": None}, {id(self): self})

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if torch.is_inference_mode_enabled():
            with _modes.on_the_cpu():
                attributes = copy.deepcopy(attributes, {id(self): self})
        super().__setstate__(attributes | {"_lock": threading.RLock()})

    def _task(self, actions: int) -> Task:
        shape, conjugate = self._shape, None
        if shape["arms"] and isinstance(self._template, ArmsAgent):
            kind, known = _kinds.split(shape["family"])
            conjugate = {"kind": kind, **known}
        width, context = shape["features"] + shape["context"], shape["context"]
        return Task(width, actions, not shape["arms"], conjugate=conjugate, context=context)

    def _fresh_agent(self, task: Task) -> Agent:
        """For a simulation. Like this agent, it will not be told the problem's true model."""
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

    def _make_inputs(self, names: list[Any] | None) -> Inputs:
        agent, limit = self._agent, 1e30
        shape: tuple[int, ...] = (self._shape["features"],)
        head, rounds = None, False
        if isinstance(agent, ModelAgent):
            head = agent.model.head
            is_scaled = (
                agent.model.scaler.initial and head.traits.is_users_network and head.standardize
            )
            rounds = bool(
                head.traits.layouts and head.traits.layouts[0].is_real.all() and not is_scaled
            )
            rounds &= agent.model.dtype is torch.float32 or not head.traits.is_users_network
            shape = shape if agent.task.context and not head.traits.layouts else head.input_shape
            # Unless the agent rescales them, the squares of inputs and rewards must stay finite.
            limit = 1e15 if agent.model.user_units and agent.model.dtype.itemsize == 4 else limit
        encoded = self.encoding.arms if self.encoding else None
        if names and encoded and list(map(str, names)) != list(encoded[: len(names)]):
            raise ValueError(f"the arms are {names}, but the encoding's are {list(encoded)}")
        arms = None if self.arms is None else Arms(self.arms, names or encoded)
        return Inputs(agent.task, shape, arms, limit, agent.reward_bounds(), head, rounds)

    def _observe(
        self, x: Any, context: Any, mask: Any, offsets: Any, member: Any, exploit: bool, k: int = 1
    ) -> Observation:
        if member is not None:
            if exploit or not self.chooser.has_members:
                raise ValueError("member= needs an ensemble that plays one member, and no exploit")
            if isinstance(member, str):
                _checks.choice("member", member, ["each"])
                member = None
            else:
                member = _checks.indices("member", member, cast(ModelAgent, self._agent).members)
        if offsets is not None and not exploit and not self._agent.scores_are_values:
            raise ValueError("this agent's scores are not values, so it takes no offsets")
        seen = self.input_parser.observation(x, context, self.encoding)
        return self.input_parser.restrict(seen, x, mask, offsets, member, k)

    def _require_learnable(self, played: Array, rewards: Array) -> None:
        """A row that the user's code refuses must not reach replay, and fail every later update."""
        if not isinstance(agent := self._agent, ModelAgent):
            return
        model, tensor = agent.model, self.chooser.tensor
        if (family := model.likelihood.family) and not family.mean:
            losses = family.nll(tensor(0 * rewards), tensor(rewards.copy()))
            if not losses.isfinite().all():
                wrong = rewards[~as_array(losses.isfinite())][0]
                raise ValueError(f"the likelihood is not finite for a reward of {wrong:g}")
        if not all(layout.is_real.all() for layout in model.head.traits.layouts):
            try:
                model.outputs(tensor(played[None]))
            except (IndexError, RuntimeError) as error:
                raise ValueError(f"the module cannot take this x: {error}") from error

    def _learn(self, played: Array, actions: Array, rewards: Array, perturbations: Any) -> None:
        if not len(rewards):
            return
        self._require_learnable(played, rewards)
        rows = self._rows(played, actions, rewards, perturbations)
        # Members that have seen fewer rows than the batch holds are too stale to be judged on it.
        is_stale = len(rewards) > Health.interval and len(rewards) > self.chooser.rewards
        evidence = self.chooser, self.input_parser.arms, played, actions, rewards
        if not is_stale:
            self._health.examine(*evidence)
        self._teach(rows)
        if is_stale:
            self._health.examine(*evidence)
        self._count(actions, rewards)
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
        teach = self._agent.shortcut("fit_batch" if converge else "learn_batch")
        teach(*[self.chooser.tensor(part[None]) for part in rows])

    def _count(self, actions: Array, rewards: Array) -> None:
        self.chooser.rewards += len(rewards)
        self._health.note(rewards.tolist())
        if self.input_parser.arms:
            self.input_parser.arms.note(actions)
