"""Ensemble sampling for one stream of decisions."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ensemble_torch import _checks, _kinds
from ensemble_torch.agents.sampling import disagreement
from ensemble_torch.ensemble import Ensemble
from ensemble_torch.heads import Head
from ensemble_torch.online import inputs, one_run, saving, voting
from ensemble_torch.online.decision import Decision
from ensemble_torch.online.health import Health
from ensemble_torch.online.voting import Array
from ensemble_torch.storage import files
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Streams

if TYPE_CHECKING:
    from ensemble_torch.tables.encoding import TableEncoding


class EnsembleSampling(Stateful):
    """Plays the best action of a random member, and trains each on its own perturbed rewards.

    x is (actions, features) for a head without arms, and (features,) for one with. One more
    leading axis makes a batch. Bad input raises ValueError and leaves the agent as it was.

    Args:
        head: the members' model class.
        members: how many there are.
        noise_std: the rewards' noise. If given, the model is the paper's, in the user's units.
            If not, the agent finds the scale of rewards and of input columns itself.
        solver: "closed-form" (the default for linear heads), "newton", "adam" (for the others),
            "sgd", or a `Solver` with settings of its own.
        seed: of all the agent's randomness. By default, a fresh one.
        dtype: float32 for the gradient solvers and float64 for the others, by default.
        device: where the members live.
        likelihood: "gaussian", or "bernoulli" for rewards between 0 and 1, such as clicks.
        forgetting: the share of its weight that an observation loses to each later one.
        exploration_floor: the chance of choosing uniformly among the allowed actions.
        anchors: (members, size) anchors to use instead of draws from the prior.
        encoding: turns DataFrames and dicts given as x into features; it is saved with the agent.
    """

    transient = ("listeners", "_settings", "_latest")

    def __init__(
        self,
        head: Head,
        members: int = 10,
        noise_std: float | None = None,
        solver: _kinds.Spec = None,
        seed: int | None = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
        *,
        likelihood: str = "gaussian",
        forgetting: float = 0.0,
        exploration_floor: float = 0.0,
        anchors: Any = None,
        encoding: "TableEncoding | None" = None,
    ) -> None:
        entropy: Any = np.random.SeedSequence().entropy if seed is None else seed
        streams = Streams(_checks.whole("seed", entropy, 0), _checks.device(device))
        if anchors is not None:
            anchors = torch.from_numpy(_checks.array("anchors", anchors))[None]
        self._model = Ensemble(
            head, 1, streams, members, noise_std, solver, dtype, likelihood, forgetting, anchors
        )
        self._settings = {
            "members": self._model.members,
            "noise_std": None if noise_std is None else float(noise_std),
            "seed": streams.seed,
            "dtype": str(self._model.dtype).removeprefix("torch."),
            "likelihood": likelihood,
            "forgetting": float(forgetting),
        }
        if encoding is not None and encoding.features != head.features:
            raise ValueError(
                f"the encoding gives {encoding.features} features, not {head.features}"
            )
        self.encoding = encoding
        self.exploration_floor = exploration_floor
        self.listeners: list[Callable[[Array, Array], None]] = []
        """Called with the actions and rewards of each update, after it."""
        self._inputs = inputs.Inputs(self._model)
        self._run = one_run.view(self._model)
        self._choice = streams.open("choice").numpy
        self._ties = streams.open("ties").numpy
        self._evaluation = streams.open("evaluation").numpy
        self._retired: list[int] = []
        self._health = Health()
        self._latest: Array | None = None
        self._noise = np.empty((0, self._model.members))

    def act(
        self, x: Any, mask: Any = None, top_k: int | None = None, exploit: bool = False
    ) -> Decision:
        """Chooses an action, with a member drawn for each row of a batch.

        `mask` is true for the allowed actions. `top_k` asks for that many, best first. `exploit`
        takes the best by the members' mean, with no exploration and no effect on later choices.
        """
        k = 1 if top_k is None else _checks.whole("top_k", top_k)
        rows, batched = self._inputs.x(x, self.encoding)
        scores = self._mask(self._outputs(rows, exploit), mask, k)
        random, ties = (self._evaluation,) * 2 if exploit else (self._choice, self._ties)
        floor = 0.0 if exploit else self._floor
        draws = random.random((len(rows), 2))
        self._latest, has_arms = rows[-1:], self._model.head.arms is not None

        # The usual case, with no ties to share, takes a fifth of the time.
        usual = not batched and top_k is None and not floor
        if usual and (favourites := voting.clear_favourites(scores[0])):
            action = favourites[int(draws[0, 0] * len(favourites))]
            share = favourites.count(action) / len(favourites)
            return Decision(action, share, rows[0, 0 if has_arms else action].copy())

        if not has_arms:
            scores = self._mask(self._outputs(rows, exploit, exact_ties=True), mask, k)
        ranking = voting.rank(scores, draws, k, floor, ties)
        chosen = rows[np.arange(len(rows))[:, None], ranking * (not has_arms)]
        index = (slice(None) if batched else 0, 0 if top_k is None else slice(None))
        probability = voting.chance(scores, ranking, floor)
        return Decision._of(ranking[index].copy(), probability[index], chosen[index])

    def update(self, decision: Decision, reward: Any, perturbations: Any = None) -> None:
        """Learns from a decision's reward, which has the shape of `decision.action`.

        `perturbations`, (..., members) in reward units, replaces the agent's own draws.
        """
        if not isinstance(decision, Decision):
            raise ValueError("update takes the Decision that act returned; for other data, observe")
        head, x = self._model.head, decision.x
        if x.shape[-1] != head.features:
            raise ValueError(f"the decision has {x.shape[-1]} features, not {head.features}")
        rewards = self._inputs.rewards(reward, x.shape[:-1])
        actions = inputs.indices("action", decision.action, head.arms or 2**53).reshape(-1)
        x = _checks.array("x", x, self._inputs.limit).reshape(-1, head.features)
        self._learn(x, actions, rewards, perturbations)

    def observe(self, x: Any, action: Any, reward: Any, perturbations: Any = None) -> None:
        """Learns from data that did not come from `act`, exactly as `update` would."""
        self._learn(*self._observations(x, action, reward), perturbations)

    def fit(self, x: Any, actions: Any, rewards: Any) -> "EnsembleSampling":
        """Warm-starts from a batch of observations, and trains to convergence.

        If x is a DataFrame, `actions` and `rewards` may name its columns.
        """
        x, actions, rewards = inputs.split_frame(x, actions, rewards, self.encoding)
        played, actions, rewards = self._observations(x, actions, rewards)
        self._noise = self._draw_noise(len(played), None)
        self._run.fit(played, actions * (self.arms is not None), rewards, self._noise)
        return self

    def predict(self, x: Any) -> Tensor:
        """(members, actions): every member's expected rewards, in reward units."""
        rows, batched = self._inputs.x(x, self.encoding)
        rewards = self._run.to_reward(self._outputs(rows, exact_ties=True))
        return torch.from_numpy(rewards if batched else rewards[0]).to(self._model.device)

    def probabilities(self, x: Any, mask: Any = None, exploit: bool = False) -> Tensor:
        """(actions,): the exact law of `act(x, mask, exploit=exploit).action`, in float64."""
        rows, batched = self._inputs.x(x, self.encoding)
        scores = self._mask(self._outputs(rows, exploit, exact_ties=True), mask, 1)
        law = torch.from_numpy(voting.law(scores, 0.0 if exploit else self._floor))
        return (law if batched else law[0]).to(self._model.device)

    def add_arm(self) -> int:
        """Adds an arm that starts at the prior, and returns its index."""
        self._model.add_arms(1)
        return self._model.head.outputs - 1

    def retire_arm(self, arm: int) -> None:
        """Stops choosing an arm. It keeps its index, and late rewards for it are still learned."""
        if self.arms is None:
            raise ValueError("this head has no arms: leave a candidate out of x instead")
        retiring = inputs.indices("arm", arm, self.arms).reshape(-1).tolist()
        self._retired = sorted({*self._retired, *retiring})

    def save(self, path: files.PathLike) -> None:
        """Writes everything that `ensemble_torch.load` needs to go on bit for bit."""
        saving.write(path, self, self._model, self._settings, self.encoding)

    def diagnostics(self) -> dict[str, float]:
        """The loss's two terms, and the members' disagreement about the latest decision."""
        figures = self._model.losses()
        if self._latest is not None:
            figures["disagreement"] = disagreement(torch.from_numpy(self._outputs(self._latest)))
        return {name: float(figure) for name, figure in figures.items()}

    @property
    def features(self) -> int:
        return self._model.head.features

    @property
    def arms(self) -> int | None:
        """How many arms there have ever been, retired ones included."""
        return self._model.head.arms

    @property
    def exploration_floor(self) -> float:
        return self._floor

    @exploration_floor.setter
    def exploration_floor(self, value: float) -> None:
        self._floor = _checks.number("exploration_floor", value, 0, 1)

    @property
    def anchors(self) -> Tensor:
        """(members, size): a copy of each member's prior draw, laid out like `weights`."""
        return self._model.loss.flatten(self._model.loss.anchors)[0]

    @property
    def weights(self) -> Tensor:
        """(members, size): a copy of each member's weights; for a linear head, arm after arm."""
        return self._model.loss.flatten(self._model.solver.weights)[0]

    @property
    def perturbations(self) -> Tensor:
        """(rows, members): those of the latest `update` or `observe`, in reward units."""
        return torch.from_numpy(self._noise * self._run.noise_std()).to(self._model.device)

    def _outputs(self, rows: Array, mean: bool = False, exact_ties: bool = False) -> Array:
        """(batch, members, actions) in the head's units; or the mean reward, as one member."""
        scores = self._run.scores(rows)
        if mean:
            scores = self._run.to_reward(scores).mean(1, keepdims=True)
        if np.count_nonzero(np.isfinite(scores)) != scores.size:
            raise ValueError("training has diverged: the members' scores are not finite")
        if exact_ties and rows.shape[1] > 1:
            voting.equalise_twins(scores, rows)
        return scores

    def _mask(self, scores: Array, mask: Any, least: int) -> Array:
        if mask is None and not self._retired and least == 1:
            return scores
        allowed = inputs.allowed_actions(mask, self._retired, scores.shape[::2], least)
        return np.where(allowed[:, None], scores, -np.inf)

    def _observations(self, x: Any, action: Any, reward: Any) -> tuple[Array, Array, Array]:
        """The (batch, features) rows that were played, and their actions and rewards."""
        rows, batched = self._inputs.x(x, self.encoding)
        actions = inputs.indices("action", action, self.arms or rows.shape[1])
        shape = (len(rows),) if batched else ()
        if actions.shape != shape:
            raise ValueError(f"action must have shape {shape}, one for each x, not {actions.shape}")
        played = rows[np.arange(len(rows)), 0 if self.arms else actions]
        return played, actions.reshape(-1), self._inputs.rewards(reward, shape)

    def _draw_noise(self, rows: int, perturbations: Any) -> Array:
        """(rows, members), in units of the noise."""
        if perturbations is None:
            return self._model.noise_stream.numpy.standard_normal((rows, self._model.members))
        if self._settings["noise_std"] is None:
            raise ValueError("perturbations are in your units, so they need noise_std")
        return self._inputs.perturbations(perturbations, rows) / self._run.noise_std()

    def _learn(self, x: Array, actions: Array, rewards: Array, perturbations: Any) -> None:
        self._noise, run = self._draw_noise(len(x), perturbations), self._run
        arms = actions.tolist() if self.arms else [0] * len(x)
        for row, reward in enumerate(rewards.tolist()):
            if self._model.count % Health.interval == Health.interval - 1:
                predictions = run.to_reward(run.scores(x[None, None, row]))[0, :, arms[row]]
                self._health.check(predictions, reward, run.noise_std())
            # Copies, so that a row that is kept does not keep its whole batch.
            run.learn(x[row].copy(), arms[row], reward, self._noise[row].copy())
        for listener in self.listeners:
            listener(actions, rewards)


def load(
    path: files.PathLike,
    device: torch.device | str | None = None,
    head: Head | None = None,
    solver: _kinds.Spec = None,
) -> EnsembleSampling:
    """The agent that `save` wrote, on `device` (the CPU by default).

    A file holds no code. If the agent's head or solver was your own class or was built on your
    own module, pass one built as it was at first.
    """
    return saving.read(path, EnsembleSampling, _checks.device(device), head, solver)
