"""A training step reads nothing from its device, and its members stay together under autocast."""

import copy
from collections import Counter

import pytest
import test_nn_modules
import torch
from test_nn_modules import LOOPED, STACKED
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ensemble_torch as et
from ensemble_torch.lab.tensorboard import watch_training
from ensemble_torch.nn import adapting

ways = test_nn_modules.ways
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
CROSS_ENTROPY = nn.CrossEntropyLoss(reduction="none")


def normal(*shape, seed=0):
    return et.Streams(seed).open("test").normal(*shape).float()


def perceptron():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


FROZEN = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False)
FACTORIES = {
    "perceptron": perceptron,
    "batch norm": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), perceptron()),
    "frozen encoder": lambda: nn.Sequential(FROZEN, perceptron()),
}
SETTINGS = {
    "found": {},
    "noise": {"noise_std": 20.0, "perturbation_scale": 0.5},
    "prior": {"prior_std": 0.5},
    "both": {"noise_std": 20.0, "prior_std": 0.5},
}
every_loss = pytest.mark.parametrize("nll", [None, CROSS_ENTROPY], ids=["squared error", "nll"])


def batch(step, nll, device="cpu"):
    x = normal(6, 4, seed=step)
    y = (x[:, 0] > 0).long() if nll else 100 + x[:, :2] * torch.tensor([1, 30])
    return [part.to(device) for part in (x, y, torch.arange(6) + step, torch.tensor(6 + step))]


def stepper(ensemble, nll):
    optimizer = torch.optim.SGD(ensemble.parameters(), 1e-3)

    def step(x, y, ids, rows):
        optimizer.zero_grad()
        (loss := ensemble.loss(ensemble(x), y, ids, rows, nll)).backward()
        optimizer.step()
        return loss.detach()

    return step


class Operations(TorchDispatchMode):
    """Counts the operations that are not views, by name."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += not function.is_view
        return function(*args, **kwargs or {})


# A step that never waits


@every_loss
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("factory", FACTORIES)
def test_whole_steps_run_on_the_meta_device_where_nothing_can_be_read(factory, settings, nll, ways):
    ensemble = et.nn.Ensemble(FACTORIES[factory], 3, **SETTINGS[settings])
    stepper(ensemble, nll)(*batch(0, nll))  # The first step looks at the values.
    step = stepper(ensemble.to("meta"), nll)
    for number in 1, 2:
        *rest, rows = batch(number, nll, "meta")
        assert step(*rest, rows if number == 1 else 50).is_meta
    assert LOOPED not in ways


@every_loss
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("factory", ["perceptron", "frozen encoder"])
def test_a_traced_step_replays_on_new_rows_as_plain_steps_go(factory, settings, nll):
    traced, plain = (et.nn.Ensemble(FACTORIES[factory], 3, **SETTINGS[settings]) for _ in range(2))
    steps = [stepper(ensemble, nll) for ensemble in (traced, plain)]
    for step in steps * 2:
        step(*batch(0, nll))
    replay = make_fx(lambda *given: steps[0](*given))(*batch(1, nll))
    steps[1](*batch(1, nll))
    for number in range(2, 8):
        with torch.no_grad():
            found = replay(*batch(number, nll))
        assert_close(found, steps[1](*batch(number, nll)), rtol=1e-4, atol=1e-5)
    assert_close(traced.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    assert traced.steps == 9


@needs_cuda
@every_loss
@pytest.mark.parametrize("factory", FACTORIES)
def test_a_captured_step_replays_as_plain_steps_go(factory, nll):
    captured, plain = (et.nn.Ensemble(FACTORIES[factory], 3).cuda() for _ in range(2))
    steps, given = [stepper(each, nll) for each in (captured, plain)], batch(0, nll, "cuda")
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for step in steps * 3:
            step(*given)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        steps[0](*given)
    for number in range(1, 6):
        for place, new in zip(given, batch(number, nll, "cuda"), strict=True):
            place.copy_(new)
        graph.replay()
        steps[1](*given)
    assert_close(captured.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("part", [0, 1], ids=["outputs", "targets"])
def test_on_a_device_a_step_that_is_not_finite_leaves_the_estimates_whole(part):
    ensemble = et.nn.Ensemble(perceptron)
    stepper(ensemble, None)(*batch(0, None))
    before = copy.deepcopy([ensemble._evidence.running, ensemble._units.table])
    (given := batch(1, None))[part][0, 0] = torch.nan
    with Operations():  # The device's way, as the CPU takes it when it is traced.
        assert ensemble.loss(ensemble(given[0]), *given[1:]).isnan()
    assert_close([ensemble._evidence.running, ensemble._units.table], before, rtol=0, atol=0)


def test_the_operations_of_the_loss_do_not_grow_with_the_weight_tensors():
    counts = []
    for depth in 1, 5:
        ensemble = et.nn.Ensemble(
            lambda n=depth: nn.Sequential(*[nn.Linear(4, 4) for _ in range(n)])
        )
        x, ids = normal(6, 4), torch.arange(6)
        ensemble.loss(ensemble(x), x, ids, 50)
        outputs = ensemble(x)
        with Operations() as operations:
            ensemble.loss(outputs, x, ids, 50)
        counts.append(operations.counts.total())
    assert counts[0] == counts[1] < 140


def test_watching_reads_only_to_write_a_point(tmp_path, monkeypatch):
    monkeypatch.setattr(watch_training, "_POINTS", 1)
    ensemble = et.nn.Ensemble(perceptron)
    step, given = stepper(ensemble, None), batch(0, None)
    with et.watch(ensemble, tmp_path):
        for _ in range(7):  # The points are at 1, 3, 7 and 15.
            step(*given)
        with Operations() as operations:
            step(*given)
        assert not operations.counts["_local_scalar_dense.default"]
        for _ in range(6):
            step(*given)
        with Operations() as operations:
            step(*given)
        assert operations.counts["_local_scalar_dense.default"]


# Members that stay together


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
        self.body, self.last = nn.TransformerEncoder(layer, 2), nn.Linear(8, 1)

    def forward(self, x):
        padded = torch.arange(x.shape[1], device=x.device) > 2 + x[:, :1, 0].sign()
        later = padded.new_ones(x.shape[1], x.shape[1]).triu(1)
        return self.last(self.body(x, later, padded)[:, :2].mean(1))


class Unusual(nn.Module):
    """It calls functions that autocast lowers, raises and promotes, and turns autocast off."""

    def __init__(self):
        super().__init__()
        self.up, self.pair = nn.ConvTranspose1d(5, 3, 2), nn.Parameter(torch.randn(9, 4))
        self.mix, self.exact = nn.Parameter(torch.randn(4, 4)), nn.Linear(4, 4)
        self.gain, self.norm = nn.Parameter(torch.randn(())), nn.GroupNorm(1, 3)

    def forward(self, x):
        hidden = self.norm(self.up(x))
        paired = hidden.float() @ self.pair
        mixed = self.gain * torch.einsum("bcf,fg->bcg", paired, self.mix)
        with torch.autocast(x.device.type, enabled=False):
            exact = self.exact(mixed.float())
        attended = functional.scaled_dot_product_attention(exact, mixed, mixed, is_causal=True)
        return (
            mixed,
            torch.cdist(mixed, mixed + 1),
            torch.cat([exact, attended], 1),
            mixed.softmax(2),
        )


def cnn():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 1)
    return nn.Sequential(*layers)


MODELS = {
    "cnn": (cnn, (8, 3, 5, 5)),
    "attention": (Attends, (4, 5, 8)),
    "unusual": (Unusual, (4, 5, 8)),
}


def results(module, x, dtype):
    """The outputs, and then the gradients and the buffers by name."""
    with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
        outputs = test_nn_modules.tensors(module(x))
    sum(output.float().asinh().sum() for output in outputs).backward()
    own = getattr(module, "module", module)
    gradient = [weight.grad for weight in own.parameters()]
    return outputs, gradient, list(own.buffers())


def gap(found, expected):
    found, expected = (torch.cat([t.float().flatten() for t in own]) for own in (found, expected))
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MODELS)
def test_members_run_together_and_agree_with_separate_modules(name, dtype, device, ways):
    factory, shape = MODELS[name]
    ensemble, x = et.nn.Ensemble(factory, 3).to(device), normal(*shape).to(device)
    member = copy.deepcopy(ensemble.member(2))
    stacked, alone = (results(module, x, dtype) for module in (ensemble, member))
    assert ways[-1] == STACKED
    for found, expected in zip(stacked, alone, strict=True):
        assert [own.dtype for own in found] == [own.dtype for own in expected]
        # A few roundings to the type's precision, or to that of a GPU's quick float32 products.
        limit = 5 * torch.finfo(dtype or torch.float16).eps
        assert not found or gap([own[2] for own in found], expected) < limit


def test_the_trial_rejects_casts_that_lose_a_norms_statistics(monkeypatch, ways):
    monkeypatch.setattr(adapting, "_NORMS", set())
    results(et.nn.Ensemble(cnn, 3), 5 + normal(8, 3, 5, 5), torch.bfloat16)
    assert ways[-1] == LOOPED


def test_members_stay_together_under_autocast_once_the_last_layer_has_its_units(ways):
    ensemble, x = et.nn.Ensemble(cnn, 3), normal(8, 3, 5, 5)
    for _ in range(3):
        with torch.autocast("cpu"):
            loss = ensemble.loss(ensemble(x), 1e5 + x[:, 0, 0, 0], range(8), 8)
        loss.backward()
    assert LOOPED not in ways and loss < 100


def test_a_call_that_the_trial_did_not_see_gets_autocasts_own_casts(ways):
    class Sometimes(nn.Linear):
        def forward(self, x, twice):
            return super().forward(x) @ self.weight if twice else super().forward(x)

    ensemble, x = et.nn.Ensemble(lambda: Sometimes(4, 4), 3), normal(6, 4)
    with torch.autocast("cpu"):
        for twice, way in (False, STACKED), (True, LOOPED):
            assert_close(ensemble(x, twice)[1], ensemble.member(1)(x, twice), rtol=0.02, atol=0.02)
            assert ways[-1] == way


@pytest.mark.parametrize("device", DEVICES)
def test_each_member_has_its_own_dropout_in_attention(device, ways):
    class Dropped(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x, need_weights=False)[0]

    twin = Dropped(8, 2, dropout=0.5)
    ensemble = et.nn.Ensemble(lambda: copy.deepcopy(twin), 3).to(device)
    x = normal(40, 2, 8).to(device)
    assert len(ensemble(x).flatten(1).unique(dim=0)) == 3 and ways[-1] == STACKED
    assert_close(*ensemble.eval()(x)[:2])


def test_long_sequences_run_in_turn(ways):
    et.nn.Ensemble(Attends, 2)(normal(1, 300, 8))
    assert ways[-1] == LOOPED


@pytest.mark.parametrize("factory", [perceptron, FACTORIES["batch norm"], Attends])
def test_a_compiled_ensemble_trains_as_a_plain_one_with_few_compilations(factory):
    x, ids = normal(6, 5, 8) if factory is Attends else normal(6, 4), torch.arange(6)
    ensembles = [et.nn.Ensemble(factory, 3) for _ in range(2)]
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=4, fail_on_recompile_limit_hit=True):
        for ensemble, call in (
            (ensembles[0],) * 2,
            (ensembles[1], torch.compile(ensembles[1], backend="eager")),
        ):
            optimizer = torch.optim.SGD(ensemble.parameters(), 0.01)
            for _ in range(6):
                optimizer.zero_grad()
                outputs = call(x)
                ensemble.loss(outputs, 50 + normal(*outputs.shape[1:]), ids, 6).backward()
                optimizer.step()
    assert_close(*(ensemble.state_dict() for ensemble in ensembles))
