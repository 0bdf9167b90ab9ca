"""Any module can be a member of `et.nn.Ensemble`, and computes there what it would alone."""

import copy
import functools
import logging
import pickle
import queue
import random
import warnings
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import ensemble_torch as et
from ensemble_torch.nn import calls, perceptron
from ensemble_torch.nn.calls import Each
from ensemble_torch.nn.stack import Stack

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated"),
    pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad"),
]
MEMBERS = 3


def normal(*shape):
    return et.Streams(0).open("test").normal(*shape)


TABLE, SEQUENCES, IMAGES = normal(6, 4), normal(6, 5, 4), normal(6, 1, 5, 5)
TOKENS = torch.arange(30).view(6, 5) % 7


def around(layer):
    return nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 2))


def normed(wrap):
    return lambda: around(wrap(nn.Linear(4, 4)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.body(x).tanh())


class Branches(Net):
    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden.relu() if hidden.sum() > 0 else hidden.sin())


class KeepsFeatures(Net):
    def forward(self, x):
        self.features = self.body(x)
        return self.head(self.features)


class CachesFromWeights(Net):
    cached = None

    def forward(self, x):
        if self.cached is None:
            self.cached = self.body.weight.detach().sum()
        return super().forward(x) * self.cached


class Remembers(Net):
    """It changes a number, a list, a dict and an unregistered tensor."""

    def __init__(self):
        super().__init__()
        self.calls, self.sums, self.table, self.total = 0, [], {}, torch.zeros(())

    def forward(self, x):
        self.calls += 1
        self.sums.append(self.body(x).sum().detach())
        self.table.setdefault("first", self.sums[0])
        self.total += 1
        return super().forward(x) * self.calls + sum(self.sums) + self.table["first"] * self.total


class CachesInANamespace(Net):
    def __init__(self):
        super().__init__()
        self.cache = SimpleNamespace(scale=None)

    def forward(self, x):
        if self.cache.scale is None:
            self.cache.scale = self.body.weight.detach().sum()
        return super().forward(x) * self.cache.scale


class RunningSum:
    def __init__(self, inner=None):
        self.total, self.inner = 0, inner

    def __call__(self, x):
        self.total = self.total + x.detach().mean()
        return x + self.total if self.inner is None else self.inner(x + self.total)


class KeepsStateInAnObject(Net):
    def __init__(self):
        super().__init__()
        self.running = RunningSum(RunningSum())

    def forward(self, x):
        return self.head(self.running(self.body(x)))


class CountsInAnArray(Net):
    def __init__(self):
        super().__init__()
        self.calls = np.zeros(1)

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * float(self.calls[0])


class ReversesGradients(Net):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(1e-12)

    def forward(self, x):
        if (hidden := self.body(x)).requires_grad:
            hidden.register_hook(torch.neg)
        return self.head(self.dropout(hidden))


class BoundsItsWeight(Net):
    def forward(self, x):
        self.body.weight.data = 0.9 * torch.renorm(self.body.weight.data, 2, 0, 0.3)
        return super().forward(x)


class ShrinksItsWeight(Net):
    def forward(self, x):
        with torch.no_grad():
            self.body.weight.mul_(0.5)
        return super().forward(x)


class OnAGraph(Net):
    def __init__(self):
        super().__init__()
        self.plain = torch.eye(6).roll(1, 0).double().to_sparse()
        self.register_buffer("edges", self.plain.T.clone(), persistent=False)

    def forward(self, x):
        return self.head(self.edges @ self.body(self.plain @ x))


class CountsInPlace(Net):
    def __init__(self):
        super().__init__()
        self.calls = torch.zeros(())

    def forward(self, x):
        return super().forward(x) * float(self.calls.add_(1))


class ReplacesBuffers(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("late", None, persistent=False)

    def forward(self, x):
        self.mean = 0.5 * self.mean + self.body(x).mean(0).detach()
        if self.late is None:
            self.late = self.mean.sum()
        return super().forward(x + self.mean) + self.late


class RefersToItself(Net):
    def __init__(self):
        super().__init__()
        self.steps = [self.body, lambda x: self.body(x).sin(), self.squash]
        self.last = functools.partial(nn.functional.linear, weight=self.head.weight)

    def squash(self, x):
        return self.body(x).tanh()

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return self.last(x) + self.head.bias


class HoldsHelpers(Net):
    def __init__(self):
        super().__init__()
        layers = [self.head]
        self.law = torch.distributions.Normal(self.body.bias, 1.0, validate_args=False)
        self.tools = SimpleNamespace(inner=SimpleNamespace(layers=[self.body]))
        self.wrapped = torch.enable_grad()(lambda x, body=self.body: layers[0](body(x)))

    def forward(self, x):
        return self.wrapped(self.law.log_prob(self.tools.inner.layers[0](x)))


class Hooked(Net):
    def __init__(self):
        super().__init__()
        self.seen = seen = {}
        self.body.register_forward_hook(lambda _, __, output: seen.update(body=output))

    def forward(self, x):
        return super().forward(x) + self.seen["body"].sum()


class Checkpointed(Net):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(lambda h: self.head(h.tanh()), self.body(x), use_reentrant=self.reentrant)


class EditsItsInput(Branches):
    def forward(self, x):
        return super().forward(x.mul_(2))


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.again, self.twin = self.body, nn.Linear(4, 4)
        self.twin.weight = self.body.weight

    def forward(self, x):
        return super().forward(self.twin(self.again(x)))


class ManyArguments(Net):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4, padding_idx=0)

    def forward(self, batch, repeats, mask=None, *, how="sum"):
        assert type(repeats) is int and batch["ids"].dtype is torch.int64 and mask is None
        tokens = getattr(self.embedding(batch["ids"] - 2**60), how)(1)
        output = super().forward(tokens + batch["dense"][0])
        return {"mean": output * repeats, "rest": (output.argmax(1), None)}


class Packed(nn.GRU):
    def forward(self, x):
        self.flatten_parameters()
        return super().forward(pack_padded_sequence(x, [5, 4, 4, 2, 1, 1], batch_first=True))[1]


class Fourier(Net):
    def __init__(self):
        super().__init__()
        self.mixing = nn.Parameter(torch.randn(3, dtype=torch.complex128))

    def forward(self, x):
        return super().forward(torch.fft.irfft(torch.fft.rfft(x) * self.mixing))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def cnn():
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(3), nn.Flatten())


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def attention():
    return nn.MultiheadAttention(4, 2, batch_first=True)


PERCEPTRON, STACKED, LOOPED, EITHER = "perceptron", "stacked", "looped", "either"
ARGUMENTS = {"ids": TOKENS + 2**60, "dense": [TABLE]}, 3
# The factory, its arguments, and how the members must run in training.
KINDS = {
    "linear": (lambda: nn.Linear(4, 2, bias=False), (TABLE,), PERCEPTRON),
    "perceptron": (
        lambda: nn.Sequential(nn.ELU(inplace=True), around(nn.GELU())),
        (TABLE,),
        PERCEPTRON,
    ),
    "perceptron on sequences": (lambda: around(nn.ReLU()), (SEQUENCES,), STACKED),
    "perceptron on one row": (lambda: around(nn.ReLU()), (TABLE[0],), STACKED),
    "subclass of Linear": (lambda: around(Doubled(4, 4)), (TABLE,), STACKED),
    "own forward": (Net, (TABLE,), STACKED),
    "batch norm": (lambda: around(nn.BatchNorm1d(4)), (TABLE,), STACKED),
    "batch norm first": (lambda: nn.BatchNorm1d(4), (TABLE,), EITHER),
    "averaging batch norm": (lambda: around(nn.BatchNorm1d(4, momentum=None)), (TABLE,), LOOPED),
    "instance norm": (
        lambda: around(nn.InstanceNorm1d(5, track_running_stats=True)),
        (SEQUENCES,),
        EITHER,
    ),
    "batch norm of no weights": (
        lambda: around(nn.BatchNorm1d(4, affine=False)),
        (TABLE,),
        STACKED,
    ),
    "softmax": (lambda: nn.Sequential(Net(), nn.Softmax(1)), (TABLE,), STACKED),
    "layer norm": (lambda: around(nn.LayerNorm(4)), (TABLE,), STACKED),
    "cnn": (cnn, (IMAGES,), STACKED),
    "lstm": (lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), (SEQUENCES,), LOOPED),
    "gru": (lambda: nn.GRU(4, 3), (SEQUENCES,), LOOPED),
    "packed gru": (lambda: Packed(4, 3), (SEQUENCES,), LOOPED),
    "lstm cell": (lambda: nn.LSTMCell(4, 3), (TABLE,), EITHER),
    "attention": (attention, (SEQUENCES,) * 3, STACKED),
    "transformer": (transformer, (SEQUENCES,), EITHER),
    "spectral norm": (normed(parametrizations.spectral_norm), (TABLE,), EITHER),
    "weight norm": (normed(parametrizations.weight_norm), (TABLE,), EITHER),
    "orthogonal": (normed(parametrizations.orthogonal), (TABLE,), EITHER),
    "older spectral norm": (normed(nn.utils.spectral_norm), (TABLE,), LOOPED),
    "older weight norm": (normed(nn.utils.weight_norm), (TABLE,), LOOPED),
    "bounded embedding": (
        lambda: nn.Sequential(nn.Embedding(7, 4, max_norm=1.0), Net()),
        (TOKENS,),
        EITHER,
    ),
    "sparse embedding": (lambda: nn.Embedding(7, 4, sparse=True), (TOKENS,), EITHER),
    "embedding bag": (lambda: nn.EmbeddingBag(7, 4), (TOKENS,), EITHER),
    "branch": (Branches, (TABLE,), LOOPED),
    "kept features": (KeepsFeatures, (TABLE,), LOOPED),
    "cache of weights": (CachesFromWeights, (TABLE,), LOOPED),
    "cache in a namespace": (CachesInANamespace, (TABLE,), LOOPED),
    "state in an object": (KeepsStateInAnObject, (TABLE,), LOOPED),
    "count in an array": (CountsInAnArray, (TABLE,), LOOPED),
    "reversed gradients": (ReversesGradients, (TABLE,), LOOPED),
    "bounded weight": (BoundsItsWeight, (TABLE,), LOOPED),
    "shrunk weight": (ShrinksItsWeight, (TABLE,), EITHER),
    "sparse graph": (OnAGraph, (TABLE,), EITHER),
    "memory": (Remembers, (TABLE,), LOOPED),
    "count in place": (CountsInPlace, (TABLE,), LOOPED),
    "replaced buffers": (ReplacesBuffers, (TABLE,), STACKED),
    "references to itself": (RefersToItself, (TABLE,), STACKED),
    "helpers": (HoldsHelpers, (TABLE,), STACKED),
    "hook": (Hooked, (TABLE,), LOOPED),
    "checkpoint": (lambda: Checkpointed(False), (TABLE,), LOOPED),
    "reentrant checkpoint": (lambda: Checkpointed(True), (TABLE,), LOOPED),
    "edited input": (EditsItsInput, (TABLE,), LOOPED),
    "tied weights": (Tied, (TABLE,), STACKED),
    "dicts and integers": (ManyArguments, ARGUMENTS, STACKED),
    "complex weights": (Fourier, (TABLE,), EITHER),
}


@pytest.fixture
def ways(monkeypatch):
    """The ways in which members have run, in order."""
    taken = []

    def spy(owner, name, way):
        def spied(*args):
            result = real(*args)
            taken.append(way)
            return result

        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, spied)

    spy(perceptron, "outputs", PERCEPTRON)
    spy(calls, "together", STACKED)
    spy(Stack, "_in_turn", LOOPED)
    return taken


def build(factory, **settings):
    return et.nn.Ensemble(factory, MEMBERS, **settings).double()


def alone(factory, ensemble):
    """New modules from the factory, with each member's state, that know nothing of the ensemble."""
    modules = [factory().double() for _ in range(ensemble.members)]
    for index, module in enumerate(modules):
        module.load_state_dict({n: t[index] for n, t in ensemble.module.state_dict().items()})
    return modules


def tensors(output):
    return [leaf for leaf in tree_leaves(output) if leaf is not None]


def backward(output):
    sum(leaf.sin().sum() for leaf in tensors(output) if leaf.requires_grad).backward()


def assert_computes_as_alone(ensemble, modules, args):
    """Outputs, gradients and buffers."""
    before = tree_map_only(torch.Tensor, torch.clone, args)
    for module in (ensemble, *modules):
        module.zero_grad()
    backward(output := ensemble(*args))
    assert_close(args, before)
    for index, module in enumerate(modules):
        backward(own := module(*tree_map_only(torch.Tensor, torch.clone, args)))
        assert_close([leaf[index] for leaf in tensors(output)], tensors(own))
        for name, weight in module.named_parameters():
            stacked = ensemble.module.get_parameter(name)
            assert_close(stacked.grad.to_dense()[index], weight.grad.to_dense())
        assert_close(ensemble.member(index).state_dict(), module.state_dict())
        assert_close(*(dict(each.named_buffers()) for each in (ensemble.member(index), module)))


@pytest.mark.parametrize("name", KINDS)
def test_members_compute_what_separate_modules_do(name, ways):
    factory, args, way = KINDS[name]
    ensemble = build(factory)
    modules = alone(factory, ensemble)
    for _ in range(3):
        assert_computes_as_alone(ensemble, modules, args)
    assert way in (EITHER, ways[-1])
    for module in (ensemble, *modules):
        module.eval()
    assert_computes_as_alone(ensemble, modules, args)
    with torch.no_grad():
        for index, module in enumerate(modules):
            own = tensors(module(*copy.deepcopy(args)))
            assert_close(tensors(ensemble.member(index)(*copy.deepcopy(args))), own)


@pytest.mark.parametrize("name", [name for name in KINDS if KINDS[name][2] != LOOPED])
def test_the_stacked_and_the_looped_way_agree(name, ways):
    factory, args, _ = KINDS[name]
    ensemble, looped = build(factory), build(factory)
    looped.module.register_forward_hook(lambda *_: None)
    outputs = [each(*args) for each in (ensemble, looped)]
    assert ways[-1] == LOOPED
    assert_close(*map(tensors, outputs))
    for output in outputs:
        backward(output)
    assert_close(ensemble.state_dict(), looped.state_dict())
    assert_close(*([weight.grad for weight in each.parameters()] for each in (ensemble, looped)))


@pytest.mark.parametrize(
    "name", [name for name in KINDS if name not in ("references to itself", "helpers", "hook")]
)
def test_a_copy_made_after_a_call_goes_on_alone(name):
    """A lambda that holds a module's parts is shared by its deep copies, here as in any module."""
    factory, args, _ = KINDS[name]
    ensemble = build(factory)
    ensemble(*args)
    twin = copy.deepcopy(ensemble)
    expected = tensors(ensemble(*args))
    for weight in ensemble.parameters():
        weight.detach().zero_()
    assert_close(tensors(twin(*args)), expected)


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_trains_and_then_predicts_in_inference_mode(name):
    factory, args, _ = KINDS[name]
    ensemble = build(factory)
    optimizer = torch.optim.Adam(ensemble.parameters(), 0.01)
    for _ in range(2):
        output = tensors(ensemble(*args))[0]
        optimizer.zero_grad()
        ensemble.loss(output, torch.ones(output.shape[1:]), range(output.shape[1]), 99).backward()
        optimizer.step()
    name, anchor = next(iter(ensemble.anchors.items()))
    assert (ensemble.module.get_parameter(name) != anchor).flatten(1).any(1).all()
    ensemble.eval()
    with torch.inference_mode():
        assert all(output.isfinite().all() for output in tensors(ensemble(*args)))


def test_keyword_arguments_and_the_outputs_layout_are_kept():
    ensemble = build(ManyArguments)
    output = ensemble(ARGUMENTS[0], repeats=2, how="mean")
    assert_close(output["mean"][1], ensemble.member(1)(ARGUMENTS[0], 2, how="mean")["mean"])
    assert output["rest"][0].dtype is torch.int64 and output["rest"][1] is None


def test_an_output_that_is_not_a_tensor_comes_as_a_list():
    class Probabilistic(Net):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x)[:, 0], 1.0, validate_args=False)

    ensemble = build(Probabilistic).eval()
    laws, y, ids = ensemble(TABLE), TABLE[:, 0], torch.arange(6)
    assert_close(laws[2].mean, ensemble.member(2)(TABLE).mean)
    means = torch.stack([law.mean for law in laws])
    expected = ensemble.loss(means, y, ids, 9, lambda mean, y: -type(laws[0])(mean, 1).log_prob(y))
    assert_close(ensemble.loss(laws, y, ids, 9, lambda law, y: -law.log_prob(y)), expected)


@pytest.mark.parametrize("last", [nn.Identity, lambda: nn.LayerNorm(1), lambda: nn.GRUCell(1, 1)])
def test_each_member_has_its_own_dropout_mask(last):
    class Dropped(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout, self.last = nn.Dropout(0.5), nn.Sequential(nn.Linear(1, 1), last())

        def forward(self, x):
            return self.dropout(x) + 0 * self.last(x[:, :1])

    def plain():
        layer = nn.Linear(1, 1, bias=False)
        return nn.Sequential(nn.Dropout(0.5), layer)

    ensemble, x = build(plain if last is nn.Identity else Dropped), torch.ones(4000, 1).double()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kept = ensemble(x) != 0
        torch.manual_seed(0)
        assert torch.equal(ensemble(x) != 0, kept), "the first call's trial drew no numbers"
    for share in (kept[0], kept[0] == kept[1], kept[1] == kept[2]):
        assert abs(share.double().mean() - 0.5) < 4 * 0.5 / 4000**0.5
    assert ensemble.eval()(x).all()


def test_a_later_call_may_take_a_branch_that_cannot_be_stacked(ways):
    class Sometimes(Net):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)

        def forward(self, x, branch):
            x = self.norm(self.body(x))
            return self.head(-x if branch and x[0, 0] > 0 else x)

    ensemble = build(Sometimes)
    modules = alone(Sometimes, ensemble)
    for branch, way in ((False, STACKED), (True, LOOPED)):
        assert_computes_as_alone(ensemble, modules, (TABLE, branch))
        assert ways[-1] == way


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_call_that_fails_raises_the_modules_error_and_changes_nothing(earlier, ways):
    ensemble = build(lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Linear(3, 1)))
    for _ in range(earlier):
        ensemble(IMAGES)
    before = copy.deepcopy(ensemble.state_dict())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ensemble(IMAGES[..., :4])
    assert_close(ensemble.state_dict(), before)
    ensemble(IMAGES)
    assert ways[-1] == STACKED


def test_each_member_keeps_what_its_own_build_drew():
    class Drawn(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("shift", torch.randn(4))
            self.plain, self.scale = torch.randn(4), random.random() + np.random.rand()
            self.listed, self.array = [[random.random()]], np.random.rand(2)
            self.helper = RunningSum(torch.randn(()))

        def forward(self, x):
            drawn = self.shift[0], self.plain[0], self.scale, self.listed[0][0], self.array[0]
            return torch.tensor(list(map(float, (*drawn, self.helper.inner))))

    output = build(Drawn)(TABLE)
    assert all(len(set(column.tolist())) == MEMBERS for column in output.T)
    assert_close(build(Drawn)(TABLE), output)


@pytest.mark.parametrize("prior_std", [None, 3.0])
def test_each_members_spectral_norm_is_its_own(prior_std):
    ensemble = build(lambda: parametrizations.spectral_norm(nn.Linear(3, 9)), prior_std=prior_std)
    for index in range(MEMBERS):
        norm = torch.linalg.matrix_norm(ensemble.eval().member(index).weight.detach(), 2)
        assert float(norm) == pytest.approx(1, abs=0.05)


def test_a_hook_and_a_layers_own_mode_reach_every_member():
    ensemble, seen = build(lambda: around(nn.BatchNorm1d(4))), []
    ensemble(TABLE)
    ensemble.module[0].register_forward_hook(lambda _, __, output: seen.append(output))
    for layer in ensemble.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.eval()
    ensemble(TABLE)
    assert_close(seen[2], nn.functional.linear(TABLE, *ensemble.member(2)[0].parameters()))
    assert len(seen) == MEMBERS and ensemble.module[1].num_batches_tracked.tolist() == [1] * MEMBERS


@pytest.mark.parametrize("name", ["perceptron", "own forward", "cnn", "gru"])
def test_autocast_gives_what_it_gives_one_module(name):
    factory, (x,), _ = KINDS[name]
    ensemble = et.nn.Ensemble(factory, MEMBERS)
    with torch.autocast("cpu"):
        output, own = (tensors(each(x.float()))[0] for each in (ensemble, ensemble.member(1)))
        loss = ensemble.loss(output, torch.zeros(output.shape[1:]), range(6), rows=6)
    assert_close(output[1], own, atol=0.02, rtol=0.02)
    loss.backward()
    assert {loss.dtype, *(weight.grad.dtype for weight in ensemble.parameters())} == {torch.float32}


@pytest.mark.parametrize("name", ["perceptron", "batch norm", "branch"])
def test_each_member_can_have_rows_of_its_own_as_separate_runs_do(name, ways):
    factory, _, way = KINDS[name]
    ensemble, x = build(factory), normal(MEMBERS, 6, 4)
    expected = [
        module(rows.clone()) for module, rows in zip(alone(factory, ensemble), x, strict=True)
    ]
    assert_close(ensemble(Each(x)), torch.stack(expected))
    assert ways[-1] == way


@pytest.mark.parametrize("factory", [Net, Branches])
def test_threads_may_predict_at_once(factory):
    ensemble = build(factory).eval()
    expected = ensemble(TABLE)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(ensemble, [TABLE] * 60)), [expected] * 60)


@pytest.mark.parametrize("factory", [KeepsFeatures, KINDS["lstm"][0]])
def test_an_ensemble_can_be_pickled_without_its_factory(factory):
    ensemble = build(lambda: factory())
    expected = ensemble(SEQUENCES)
    assert_close(pickle.loads(pickle.dumps(ensemble))(SEQUENCES), expected)


def test_a_compiled_member_is_its_own():
    ensemble, plain = build(lambda: torch.compile(Net(), backend="eager")), build(Net)
    with warnings.catch_warnings(action="ignore"):  # The compiler looks at each weight's grad.
        assert_close(ensemble(TABLE), plain(TABLE))


def test_a_hook_of_the_users_own_object_reaches_that_object():
    class Probe:
        def __init__(self, layer):
            self.layer, self.last = layer, None
            layer.register_forward_hook(self.record)

        def record(self, layer, inputs, output):
            self.last = output

    ensemble = build(Net)
    probe = Probe(ensemble.module.head)
    assert_close(ensemble(TABLE)[-1], probe.last)


@pytest.mark.parametrize("form", ["object", "method", "closure"])
def test_a_hooks_record_stays_the_users(form):
    class Record:
        def __init__(self):
            self.outputs = []

        def __call__(self, layer, inputs, output):
            self.outputs.append(output)

    ensemble, record = build(Net), Record()
    hooks = {"object": record, "method": record.__call__, "closure": lambda *given: record(*given)}
    ensemble.module.record = record
    ensemble.module.head.register_forward_hook(hooks[form])
    assert_close(ensemble(TABLE), torch.stack(record.outputs))


def test_a_hook_that_forward_registers_is_its_members_own():
    class Registers(Net):
        def forward(self, x):
            self.head.register_forward_hook(lambda _, __, output: 2 * output)
            return super().forward(x) if x[0, 0] < 100 else x  # The branch keeps them apart.

    ensemble = build(Registers)
    assert_close(ensemble(TABLE), torch.stack([own(TABLE) for own in alone(Registers, ensemble)]))


def test_an_object_that_reaches_outside_is_shared():
    class Reports(Net):
        def __init__(self):
            super().__init__()
            self.queue, self.log = reports, logging.getLogger(__name__)

        def forward(self, x):
            self.queue.put(len(x))
            return super().forward(x)

    reports = queue.Queue()
    member = build(Reports).member(1)
    member(TABLE)
    assert reports.get_nowait() == 6 and member.log is logging.getLogger(__name__)


def test_torch_func_and_export_take_an_ensemble_with_buffers():
    ensemble = build(KINDS["batch norm"][0]).eval()
    found = torch.func.grad(lambda x: ensemble(x).sum())(TABLE)
    x = TABLE.clone().requires_grad_()
    assert_close(found, torch.autograd.grad(ensemble(x).sum(), x)[0])
    assert_close(torch.export.export(ensemble, (TABLE,)).module()(TABLE), ensemble(TABLE))


def test_the_first_call_may_be_inside_a_checkpoint(ways):
    inside, plain = build(Net), build(Net)
    backward(plain(TABLE))
    backward(checkpoint(inside, TABLE, use_reentrant=False))
    assert_close(inside.module.body.weight.grad, plain.module.body.weight.grad)
    assert LOOPED not in ways


def test_a_memory_format_leaves_the_stacked_weights_as_fused_optimisers_need_them():
    ensemble = nn.Sequential(build(cnn)).to(torch.float32, memory_format=torch.channels_last)
    assert all(weight.is_contiguous() for weight in ensemble.parameters())
    assert_close(ensemble(IMAGES.float()), build(cnn)(IMAGES).float())


def test_a_cache_that_train_clears_follows_the_training():
    class Cached(CachesFromWeights):
        def train(self, mode=True):
            self.cached = None
            return super().train(mode)

    ensemble = build(Cached).eval()
    ensemble(TABLE)
    ensemble.train().module.body.weight.detach().add_(1)
    assert_computes_as_alone(ensemble.eval(), alone(Cached, ensemble), (TABLE,))


def test_a_kept_state_carries_gradients_and_can_be_detached_or_reset():
    class Stateful(nn.LSTMCell):
        state = None

        def forward(self, x):
            self.state = super().forward(x, self.state)
            return self.state[0]

    ensemble = build(factory := lambda: Stateful(4, 3))
    modules, zeros = alone(factory, ensemble), torch.zeros(6, 3).double()
    for change in (lambda h, c: (h.detach(), 0.5 * c.detach()), lambda *_: (zeros, zeros)) * 2:
        for each in (ensemble, *modules):
            each(TABLE.flip(0))
        assert_computes_as_alone(ensemble, modules, (TABLE,))
        assert ensemble.module.state[0].shape == (MEMBERS, 6, 3)
        for module in (ensemble.module, *modules):
            module.state = change(*module.state)


@dataclass
class Batch:
    x: torch.Tensor

    def __getitem__(self, name):
        return getattr(self, name)

    def __setitem__(self, name, value):
        setattr(self, name, value)


@pytest.mark.parametrize("kind", [dict, UserDict, Batch])
def test_a_member_does_not_see_what_another_wrote_into_its_argument(kind):
    class Writes(Net):
        def forward(self, batch):
            batch["x"] = self.body(batch["x"].mul_(2))
            return self.head(batch["x"])

    ensemble = build(Writes)
    expected = [module(kind(x=TABLE.clone())) for module in alone(Writes, ensemble)]
    for hooked in (False, True):
        if hooked:
            ensemble.module.register_forward_hook(lambda *_: None)
        assert_close(ensemble(kind(x=TABLE)), torch.stack(expected))


def test_cached_parametrisations_are_each_members_own():
    ensemble = build(KINDS["weight norm"][0])
    expected = ensemble(TABLE)
    ensemble.module.register_forward_hook(lambda *_: None)
    with parametrize.cached():
        assert_close(ensemble(TABLE), expected)


def test_a_forward_may_autocast_draw_from_python_or_choose_its_outputs_size():
    class Casts(Net):
        @torch.autocast("cpu")
        def forward(self, x):
            return super().forward(x)

    class Draws(Net):
        def forward(self, x):
            return 0 * super().forward(x)[0, 0] + random.random()

    class Selects(Net):
        def forward(self, x):
            return (hidden := self.body(x))[hidden > 0]

    assert et.nn.Ensemble(Casts)(TABLE.float()).dtype is torch.bfloat16
    assert len(build(Draws)(TABLE).unique()) == MEMBERS
    ensemble = build(Selects)
    assert_close(list(ensemble(TABLE)), [module(TABLE) for module in alone(Selects, ensemble)])


@pytest.mark.parametrize("training", [False, True])
def test_a_frozen_encoder_with_buffers_runs_once_while_they_agree(training):
    class Unshared(nn.Module):
        def forward(self, x):
            shared.append(not torch._C._functorch.is_batchedtensor(x))
            return x

    encoder, shared = cnn().requires_grad_(False), []
    ensemble = build(lambda: nn.Sequential(encoder, Unshared(), nn.Linear(3, 1))).train(training)
    for agree in (True, False):
        twins = [copy.deepcopy(ensemble.member(index)) for index in range(MEMBERS)]
        expected = torch.stack([twin(IMAGES) for twin in twins])
        assert_close(ensemble(IMAGES), expected)
        assert shared[-1] == agree
        assert_close(ensemble.member(2).state_dict(), twins[2].state_dict())
        ensemble.module[0][1].running_mean[2] += 1


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(nn.Linear(2, 1))


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (nn.Linear(2, 1), "a factory is a function"),
        (nn.Linear, "missing 2 required"),
        (lambda: 3, "a factory is a function"),
        (nn.ReLU, "no weights to train"),
        (lambda: nn.LazyLinear(2), "call the module once in the factory"),
        (scripted, "TorchScript"),
        (lambda: nn.Linear(2, random.randint(1, 99)), "same layers and shapes"),
    ],
)
def test_an_unusable_factory_is_refused_with_the_fix(factory, message):
    with pytest.raises(ValueError, match=message):
        et.nn.Ensemble(factory)
