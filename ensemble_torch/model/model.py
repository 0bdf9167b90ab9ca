"""The model of an agent, which takes in rows and refits on a schedule."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ensemble_torch._arrays import cast
from ensemble_torch._kinds import acts_as
from ensemble_torch.data import Kept, Rows
from ensemble_torch.heads import Head, LinearHead, MLPHead, played
from ensemble_torch.model import batches, finding
from ensemble_torch.model.batches import Batch
from ensemble_torch.model.building import build
from ensemble_torch.model.members import Members
from ensemble_torch.model.settings import Found, Given
from ensemble_torch.model.solvers.buffer import Buffer
from ensemble_torch.model.solvers.closed_form import ClosedForm
from ensemble_torch.model.solvers.gradient import SGD, Adam
from ensemble_torch.model.solvers.last_layer import LastLayer
from ensemble_torch.model.tuning.schedule import LARGE_BATCH, Schedule, sparse_refits
from ensemble_torch.storage.state import Stateful
from ensemble_torch.streams import Streams

_FAR = 0.25  # A move in log-odds or log rate.
_MOSTLY_NEW = 3  # A batch with this many times all the earlier weight is learned as a whole log.
_FITTED_ROWS = 8000  # `fit` trains on a shorter log as if it came again until it had this many.
_MOST_REPEATED = 32_000  # Heavy rows are trained on as if repeated, until there would be this many.
_TAKE_ARRAYS = {LinearHead, MLPHead, ClosedForm, LastLayer, Adam, SGD}


class Model(Stateful):
    """Learns an agent's members, for each of many runs, and publishes them as `acting`.

    Unless its settings were given, the model estimates them again at each *refit*, a few times for
    each doubling of the rows. It takes the arguments of `building.build`, and copies the head.
    """

    _saved = {"count": "count", "head": "head", "scaler": "loss.scaler"}
    _saved |= {"randomness": "loss.randomness", "settings": "loss.settings", "loss": "loss"}
    _saved |= {"solver": "solver", "recent_rows": "recent"}
    _saved |= {"excess_weight": "_excess", "weight_at_refit": "_refitted_at"}

    def __init__(self, head: Head, runs: int, streams: Streams, *given: Any, **named: Any) -> None:
        self.runs, self.device, self.head = runs, streams.device, copy.deepcopy(head)
        solver, self.loss = build(self.head, runs, streams, *given, **named)
        self.solver: Any = solver
        self.members, self.networks = self.loss.members, self.loss.randomness.networks
        self.dtype, self.user_units = self.loss.dtype, isinstance(self.loss.settings, Given)
        self.count, self.refits, self.recent = 0, solver.refits_per_doubling(), Buffer(limit=8)
        self._excess = self._refitted_at = 0.0
        self._has_store = acts_as(solver) in (ClosedForm, LastLayer)
        kinds = {acts_as(self.head, "priors", "setup"), acts_as(solver), acts_as(solver.stepping)}
        is_discounted = solver.is_exact and self.loss.retention < 1 and not self.refits
        is_plain = kinds <= _TAKE_ARRAYS and not is_discounted
        self.takes_arrays = is_plain and runs == 1 and self.device.type == "cpu"
        """Whether acting, and `learn` for one row, also take NumPy arrays, which are quicker."""
        self.restored()

    def restored(self) -> None:
        self.solver.read_settings(self.loss.settings)
        self.acting = Members(self.loss)
        """The members as of the latest `publish`. Acting reads nothing else that changes."""
        self.schedule = Schedule(self.refits, self.loss.retention, self.solver.shortest_refit_gap())
        self._next_refit = self.schedule.after(self.count)
        self.publish()

    def learn(
        self,
        x: Tensor,
        arm: Tensor,
        reward: Tensor,
        noise: Tensor | None = None,
        weight: Tensor | None = None,
        converge: bool = False,
        is_shared: bool = False,
    ) -> Callable[[], None] | None:
        """Takes in rows, oldest first, with the refits and the steps that they would get singly.

        The exception is a large batch, which takes fewer refits and fewer, larger steps.

        Args:
            x: (runs, rows, features).
            arm: (runs, rows): the output that was played.
            reward: (runs, rows).
            noise: (runs, rows, members) perturbations in units of σ. By default they are drawn.
            weight: (runs, rows): how many rows each counts as, if the solver `weighs_rows`.
            converge: whether the rows are a whole log, to train on for as long as is of use.
            is_shared: whether other threads may be waiting to act.

        Returns:
            None or, if shared, the rest of the work after the brief part that changes what acting
            reads. Others may act while that runs, and `publish` then gives them the new members.
        """
        batch, solver = self._batch(x, arm, reward, noise, weight, converge), self.solver
        if is_shared and self._is_brief(batch) and not converge:
            solver.layers.update(rows := self.loss.scaler.rows(*batch))
            return partial(self._store, batch, rows)
        if is_shared and (frozen := solver.frozen()):
            self.acting.predictor = frozen
            return partial(self._learn, batch, converge)
        try:
            self._learn(batch, converge)
        finally:
            self.publish()
        return None

    def publish(self) -> None:
        """Brings `acting` up to date with all that has been learned."""
        acting, solver = self.acting, self.solver
        if acting.settings is not solver.loss.settings:
            acting = Members(solver.loss)
        acting.predictor, acting.count = solver.layers if solver.is_exact else solver, self.count
        self.acting = acting

    def refit(self) -> None:
        """Estimates the settings again, unless they were given, and updates the members to suit."""
        solver = self.solver.successor()
        if isinstance(old := solver.loss.settings, Found):
            evidence = solver.evidence()
            settings, parameters = solver.apply(finding.measure(evidence, old, solver.loss))
            solver.loss.settings = finding.conclude(settings, evidence, parameters)
        else:
            solver.refresh()
        # One assignment, so that an interruption leaves either the old solver or the new one.
        self.solver, self.loss = solver, solver.loss
        self._next_refit, self._refitted_at = self.schedule.after(self.count), self._weight

    def take_arms(self, kept: Kept, added: int) -> None:
        """Keeps some arms, frees the others' weights and rows, and appends new ones at the prior.

        Args:
            kept: the arms that stay, which are then numbered from 0. See `can_free_arms`.
            added: the number of new arms.
        """
        head, loss = self.head, self.loss
        if head.arms is None or not head.per_arm:
            raise ValueError("to gain arms, a head needs arms and a linear last layer")
        head.arms = added + (head.arms if isinstance(kept, slice) else len(kept))
        anchors, loss.prior_draws = loss.randomness.anchors(head, self.dtype)
        loss.take_arms(kept, anchors)
        self.solver.take_arms(kept)
        self.recent.take_arms(kept)
        if isinstance(loss.settings, Found):
            loss.settings = finding.take_arms(loss.settings, kept, added, loss.constants)
        self.restored()

    def can_free_arms(self) -> bool:
        """Returns whether arms may be renumbered. A user's own code may rely on an arm's index."""
        parts = [self.solver, self.solver.stepping, head := self.head]
        while head := getattr(head, "inner", None):  # type: ignore[assignment]
            parts.append(head)
        # Where there is a projection, the arms' outputs are among the other arms' features.
        has_names = not self.solver.is_exact or self.solver.layers.names
        return all(map(acts_as, parts)) and bool(self.head.per_arm and has_names)

    def _batch(
        self, x: Tensor, arm: Tensor, reward: Tensor, noise: Any, weight: Any, converge: bool
    ) -> Batch:
        rows: Batch = (x, arm, cast(reward, torch.float64))
        rows += () if weight is None else (weight,)
        # A row's age may matter, or in a model with given settings its own perturbation.
        if (converge or weight is not None) and not self.user_units and self.loss.retention == 1:
            # The noise is measured between refits, so one that is mostly new needs several.
            is_new = weight is not None and _excess(weight) > _MOSTLY_NEW * self._weight
            if is_new and x.shape[1] > 1 and not self.loss.noise_std:
                rows, noise, converge = batches.split(*rows), None, True
            rows = batches.shuffled(*rows) if converge else rows
        noise = self.loss.randomness.noise(rows[0].shape[1]) if noise is None else noise
        return self.loss.scaler.encode(rows[0]), rows[1], rows[2], noise, *rows[3:]

    def _learn(self, batch: Batch, converge: bool) -> None:
        """Cuts a batch where refits are due, and learns each piece."""
        if not (total := batch[0].shape[1]):
            return
        if len(batch) == 4 and not converge and self.count + total < self._next_refit:
            self.solver.learn(rows := self.loss.scaler.rows(*batch))  # The usual case.
            return self._note(batch, rows)
        start, (due, passes) = self.count, self._plan(batch, converge)
        may_stray = len(batch) > 4 and self.loss.likelihood.family and self.solver.is_exact
        before = self._parameter(batch) if may_stray and start + total not in due else None
        for stop in due if start + total in due else [*due, start + total]:
            part = slice(self.count - start, stop - start)
            piece = batch if stop - self.count == total else tuple(a[:, part] for a in batch)
            rows = self.loss.scaler.rows(*piece)
            self.solver.learn(rows, passes) if passes else self.solver.add(rows)
            self._note(piece, rows)
            if stop in due:
                self.refit()
        # Laplace's approximation holds only near the mean at which it was taken.
        if before is not None and (self._parameter(batch) - before).abs().max() > _FAR:
            self.refit()
        if converge:
            self.solver.converge()

    def _plan(self, batch: Batch, converge: bool) -> tuple[list[int], int]:
        """Returns the counts at which a batch is refitted, and the factor on its training.

        Both go by weight as well as by rows, since a heavy row stands for many.
        """
        rows, excess = batch[0].shape[1], _excess(batch[4]) if len(batch) > 4 else 0.0
        start, stop, due = self.count, self.count + rows, []
        if converge and self.user_units:
            return [], 0  # The solver trains when it has all the rows.
        if converge:  # The noise is measured on rows that the members have not yet seen.
            due = self.schedule.few(start, stop)
        elif stop >= self._next_refit:
            due = self.schedule.between(start, stop)
            # Only an exact layer's refits cost much, and gradient steps need them all to keep up.
            if due and rows >= LARGE_BATCH and self.solver.is_exact:
                is_plain = isinstance(self.solver, ClosedForm) and self.loss.retention == 1
                due = sparse_refits(start, stop) if is_plain else self.schedule.few(start, due[-1])
        passes = max(1, _FITTED_ROWS // rows) if converge else 1
        if not excess:
            return due, passes
        # A few heavy rows, such as a day's clicks and its misses, mean nothing apart.
        cuts = [count for count in due if count < stop and rows >= LARGE_BATCH]
        has_grown = self._weight + rows + excess > self._refitted_at * (1 + 1 / max(1, self.refits))
        is_due = self.refits and (has_grown or len(cuts) < len(due))
        repeats = min(int(1 + excess / rows), _MOST_REPEATED // stop)
        return [*cuts, stop] if is_due else cuts, max(passes, repeats)

    @property
    def _weight(self) -> float:
        """The weight of all the rows so far, in which none counts for less than 1."""
        return self.count + self._excess

    def _is_brief(self, batch: Batch) -> bool:
        """Returns whether exact last layers can take these rows at once, with no refit between."""
        most = min(LARGE_BATCH - 1, self._next_refit - self.count)
        if not (self._has_store and batch[0].shape[1] <= most):
            return False
        return len(batch) == 4 or not (
            self.refits and (self.loss.likelihood.family or _excess(batch[4]))
        )

    def _store(self, batch: Batch, rows: Rows) -> None:
        """Ends the learning of a few rows that the last layers already have."""
        self.solver.store(rows)
        self._note(batch, rows)
        if self.count == self._next_refit:
            self.refit()

    def _note(self, batch: Batch, rows: Rows) -> None:
        if rows.raw is not None:
            self.solver.unseen.append((rows.raw, batch[1], *batch[3:]))
        self.recent.append(batch)
        self.count += batch[0].shape[1]
        if len(batch) > 4:
            self._excess += _excess(batch[4])

    def _parameter(self, batch: Batch) -> Tensor:
        """Returns the mean log-odds or log rate of a batch's heaviest rows."""
        heaviest = batch[4].amax(0).argsort(descending=True)[:LARGE_BATCH]
        (x, arm), loss = (part[:, heaviest] for part in batch[:2]), self.loss
        mean = played(self.solver.outputs(loss.scaler.embed_played(x)), arm).mean(1)
        return loss.likelihood.base + loss.likelihood.gain * mean[:, None]


def _excess(weight: Tensor) -> float:
    """Returns how much more (runs, rows) weights count for than their rows, in the heaviest run."""
    return float((weight - 1).clamp(min=0).sum(1).max())
