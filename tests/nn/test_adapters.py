"""Layers that change themselves with their mode, or when they are loaded."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import ensemble_torch as et
from ensemble_torch.nn import building
from ensemble_torch.nn.global_random import seeded
from ensemble_torch.nn.modes import differentiable_recurrence

X = et.Streams(0).open("x").normal(24, 3).float()


class Adapted(nn.Module):
    """A frozen weight with a low-rank adapter, which `eval` folds into it."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(12.0).view(4, 3) / 12, requires_grad=False)
        self.down, self.up = nn.Parameter(torch.randn(1, 3)), nn.Parameter(torch.randn(4, 1))
        self.is_folded = False

    def fold(self, sign=1):
        self.weight.data += sign * self.up @ self.down
        self.is_folded = sign > 0

    def train(self, mode=True):
        super().train(mode)
        if mode == self.is_folded:
            self.fold(-1 if mode else 1)

    def forward(self, x):
        return x @ (self.weight if self.is_folded else self.weight + self.up @ self.down).T


def adapted():
    return nn.Sequential(Adapted(), nn.Tanh(), nn.Linear(4, 1))


@pytest.mark.filterwarnings("ignore:the factory draws the frozen")  # If it is built folded.
@pytest.mark.parametrize("factory", [adapted, lambda: adapted().eval()])
@pytest.mark.parametrize(
    "change", [lambda e: e.eval(), lambda e: e.member(0).eval(), lambda e: e.member(0)[0].fold()]
)
def test_folding_an_adapter_changes_no_members_outputs(factory, change):
    ensemble = et.nn.Ensemble(factory, 3, seed=0)
    before = ensemble(X)
    change(ensemble)
    torch.testing.assert_close(ensemble(X), before)
    torch.testing.assert_close(ensemble.train()(X), before)


def test_without_the_guard_that_layer_would_break_the_ensemble(monkeypatch):
    monkeypatch.setattr(building, "without_folding", lambda module: module)
    with pytest.raises(RuntimeError, match="shape"):
        et.nn.Ensemble(adapted, 3, seed=0).eval()


def test_a_merged_member_keeps_its_outputs():
    ensemble = et.nn.Ensemble(adapted, 3, seed=0)
    (member := ensemble.member(1))[0].fold()
    torch.testing.assert_close(member(X), ensemble(X)[1])


def with_load_hook():
    def rename(layer, state, prefix, *_):
        assert layer is not None
        if f"{prefix}old" in state:
            state[f"{prefix}weight"] = state.pop(f"{prefix}old")

    module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    module[0].register_load_state_dict_pre_hook(rename)
    return module


def checkpointed():
    return nn.Sequential(checkpoint_wrapper(nn.Linear(3, 4)), nn.Tanh(), nn.Linear(4, 1))


def tied():
    module = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 1))
    module[2].weight = module[0].weight
    return module


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("factory", [with_load_hook, checkpointed, tied, adapted])
def test_an_ensemble_loads_copies_and_trains_on(factory, assign):
    saved, loaded = (et.nn.Ensemble(factory, 3, seed=seed) for seed in (0, 1))
    loaded.load_state_dict(copy.deepcopy(saved.state_dict()), assign=assign)
    ensembles = [saved, loaded, copy.deepcopy(saved)]
    for each in ensembles:
        optimizer = torch.optim.SGD(each.parameters(), 0.01)
        each.loss(each(X), X[:, 0], torch.arange(24), rows=24).backward()
        optimizer.step()
    for each in ensembles[1:]:
        torch.testing.assert_close(each(X), saved(X))
    member = copy.deepcopy(saved.member(0))
    member.load_state_dict(saved.member(2).state_dict())
    torch.testing.assert_close(member(X), saved(X)[2])


def ignore(*_):
    pass


def with_plain_hook():
    (layer := nn.Linear(3, 1)).register_load_state_dict_pre_hook(ignore)
    return layer


def test_a_pickled_ensemble_with_a_load_hook_opens():
    ensemble, file = et.nn.Ensemble(with_plain_hook, 3, seed=0), io.BytesIO()
    torch.save(ensemble, file)
    opened = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    opened.load_state_dict(ensemble.state_dict())
    assert torch.equal(opened(X), ensemble(X))


@pytest.mark.parametrize(
    "head",
    [et.ModuleHead, et.BackboneHead, lambda *sizes: et.BackboneHead(*sizes, trained=True)],
)
@pytest.mark.parametrize("factory", [with_load_hook, checkpointed, adapted])
def test_an_agent_learns_saves_and_copies_with_them(factory, head, tmp_path):
    agent = et.EnsembleSampling(head(factory, 3, 1), 2, seed=0)
    agent.observe(X, [0] * 24, X[:, 0])
    agent.save(tmp_path / "agent")
    expected = agent.predict(X)
    for other in (et.load(tmp_path / "agent", head=head(factory, 3, 1)), copy.deepcopy(agent)):
        torch.testing.assert_close(other.predict(X), expected)
    member = copy.deepcopy(agent.member(1)).eval()
    torch.testing.assert_close(member(X).double(), expected[:, 1], rtol=1e-4, atol=1e-4)


def test_where_cuda_runs_an_idle_recurrent_layer_is_lent_the_training_mode(monkeypatch):
    with seeded(0):
        layer = nn.LSTM(3, 2, 2, dropout=0.5).eval()
    expected = layer(X)[0]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with differentiable_recurrence([layer]):
        assert layer.training and torch.equal(layer(X)[0], expected)
    assert not layer.training and layer.dropout == 0.5


class FrozenRecurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 3)
        with seeded(0):
            self.gru = nn.GRU(3, 1, batch_first=True).requires_grad_(False)

    def forward(self, x):
        return self.gru(self.first(x)[:, None])[0][:, 0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_cudnn_differentiates_a_recurrent_layer_in_evaluation_mode():
    agent = et.EnsembleSampling(et.ModuleHead(FrozenRecurrence, 3, 1), 2, seed=0, device="cuda")
    agent.observe(X, [0] * 24, X[:, 0])
    ensemble = et.nn.Ensemble(FrozenRecurrence, 2, seed=0).cuda().eval()
    for module in (agent.member(0), ensemble):
        module(x := X.cuda().requires_grad_()).sum().backward()
        assert x.grad.any()


def with_a_new_layer(base):
    base[1] = nn.Sequential(nn.ReLU(), nn.Linear(8, 8))
    return nn.Sequential(base)


def redrawn(base):
    base[2].weight.data.normal_()
    return nn.Sequential(base, nn.Linear(1, 1))


USERS = {
    "ensemble": lambda factory: et.nn.Ensemble(factory, 3),
    "module": lambda factory: et.EnsembleSampling(et.ModuleHead(factory, 4)),
    "backbone": lambda factory: et.EnsembleSampling(et.BackboneHead(factory, 4, trained=True)),
}


@pytest.mark.parametrize("user", USERS.values(), ids=USERS)
@pytest.mark.parametrize("edit", [with_a_new_layer, redrawn])
def test_a_factory_that_edits_an_outside_module_is_refused(edit, user):
    base = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    user(lambda: edit(copy.deepcopy(base)))
    with pytest.raises(ValueError, match="deepcopy"):
        user(lambda: edit(base))


@pytest.mark.parametrize("user", USERS.values(), ids=USERS)
def test_an_outside_module_is_left_as_it_was(user):
    base = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 8)), nn.BatchNorm1d(8))
    before = copy.deepcopy(base.state_dict())
    user(lambda: nn.Sequential(base, nn.Linear(8, 1)))
    torch.testing.assert_close(base.state_dict(), before, rtol=0, atol=0)
    assert all(layer.training for layer in base.modules())
