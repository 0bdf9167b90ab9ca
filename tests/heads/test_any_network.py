"""Users' modules as they are: any layers, any inputs, and frozen parts."""

import copy
import math
import pickle
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import torch
from peek import head_anchors, head_weights
from test_module_heads import fixed, normal, play
from torch import nn
from torch.nn.utils import parametrizations

import ensemble_torch as et
from ensemble_torch.environments import Classification

TOKENS = {"ids": torch.zeros(4, dtype=torch.long), "dense": torch.zeros(2)}


def cnn():
    body = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)
    return nn.Sequential(*body, nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


class Sequence(nn.Module):
    """It reads an image's rows in order."""

    def __init__(self, body):
        super().__init__()
        self.body, self.out = body, nn.Linear(4, 2)

    def forward(self, x):
        states = self.body(x[:, 0])
        self.features = (states[0] if isinstance(states, tuple) else states).mean(1)
        return self.out(self.features)


def transformer():
    return Sequence(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1))


def perceptron(wrap=lambda layer: layer, width=8, ending=nn.Identity):
    layers = wrap(nn.Linear(16, width)), nn.ReLU(), nn.Linear(width, 2), ending()
    return nn.Sequential(nn.Flatten(), *layers)


MODULES = {
    "cnn": cnn,
    "gru": lambda: Sequence(nn.GRU(4, 4, batch_first=True)),
    "lstm": lambda: Sequence(nn.LSTM(4, 4, 2, batch_first=True, dropout=0.1)),
    "transformer": transformer,
    "older weight norm": lambda: perceptron(nn.utils.weight_norm),
    "sigmoid": lambda: perceptron(ending=nn.Sigmoid),
    "wide": lambda: perceptron(width=300),
}


class Shop(nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.table, self.out = nn.Embedding(5, 3), nn.Linear(5, outputs)

    def forward(self, ids, dense):
        assert ids.dtype == torch.long and dense.is_floating_point()
        return self.out(torch.cat([self.table(ids % 100_000_000).mean(1), dense], 1))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.item, self.user = nn.Linear(2, 4), nn.Linear(3, 4)

    def forward(self, item, user):
        return (self.item(item) * self.user(user)).sum(1)


class Joined(Towers):
    def forward(self, x):
        return super().forward(x[:, :2], x[:, 2:])


class Counting(nn.Module):
    rows: ClassVar = []

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 20_000), nn.Tanh(), nn.Linear(20_000, 4))

    def forward(self, x):
        self.rows.append(len(x))
        return self.layers(x)


def shoppers(rows, seed=0, first_id=0):
    ids = first_id + et.Streams(seed).open("ids").integers(4, rows, 1).expand(-1, 4)
    return {"ids": ids, "dense": 1000 + 50 * normal(rows, 2, seed=seed).float()}


pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


@pytest.mark.parametrize("name", MODULES)
def test_any_module_learns_in_a_simulation(name):
    labels = torch.arange(200) % 2
    images = normal(200, 16) + 4 * labels[:, None] - 2
    agent = et.agents.ES(2, head=et.ModuleHead(MODULES[name], (1, 4, 4), 2, standardize=False))
    steps, runs = 60, 2
    result = et.simulate(Classification(images, labels), agent, steps, runs)
    assert result.regret < steps / 2 - 5 * math.sqrt(steps / 4 / runs)


@pytest.mark.parametrize("noise_std", [None, 0.5])
@pytest.mark.parametrize("name", MODULES)
def test_it_goes_on_bit_for_bit_in_any_copy_whatever_the_global_state(name, noise_std, tmp_path):
    head, before = et.ModuleHead(MODULES[name], (1, 4, 4), 2), torch.get_rng_state()
    agent = et.EnsembleSampling(head, 2, noise_std, seed=0)
    play(agent, 5)
    assert torch.equal(torch.get_rng_state(), before)
    agent.save(tmp_path / "agent")
    copies = [agent, et.load(tmp_path / "agent", head=head), copy.deepcopy(agent)]
    copies[1].predict(normal(3, 16))
    for seed, each in enumerate(copies):
        fixed(lambda each=each: play(each, 5, seed=1), seed)
    assert all(torch.equal(each.predict(normal(16)), agent.predict(normal(16))) for each in copies)


class Modes(nn.Linear):
    seen: ClassVar = set()

    def forward(self, x):
        self.seen.add((self.weight.requires_grad, self.training))
        return super().forward(x)


def test_only_training_is_in_training_mode_and_never_for_a_frozen_layer():
    def factory():
        return nn.Sequential(fixed(lambda: Modes(2, 2)).requires_grad_(False), cnn_top())

    def cnn_top():
        return nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(), nn.Linear(2, 2))

    agent = et.EnsembleSampling(et.ModuleHead(factory, 2, 2), 3, noise_std=1.0, seed=0)
    play(agent, 6)
    x = normal(5, 2)
    torch.testing.assert_close(agent.predict(x)[2], agent.predict(x[2]), rtol=1e-4, atol=1e-5)
    assert Modes.seen == {(False, False)}
    statistics = [agent.member(m).state_dict() for m in range(3)]
    assert [own["1/0/num_batches_tracked"] for own in statistics] == [5] * 3  # Not for one row.


def test_dropout_is_on_in_training_and_differs_between_steps():
    kept = []

    def factory():
        module = nn.Sequential(nn.Dropout(), nn.Linear(16, 2))
        module[0].register_forward_hook(lambda _, x, out: kept.append(out != 0))
        return module

    agent = et.EnsembleSampling(
        et.ModuleHead(factory, 16, 2, standardize=False), 1, noise_std=1.0, seed=0
    )
    masks = []
    for _ in range(2):
        agent.observe(np.ones(16), 0, 1.0)
        masks.append(kept[-1][0])
    agent.act(np.ones(16))
    assert kept[-1].all() and not masks[0].all() and not torch.equal(*masks)


class Scaled(nn.Linear):
    def __init__(self, *shape):
        super().__init__(*shape, bias=False)
        self.register_buffer("size", torch.linalg.matrix_norm(self.weight.detach(), 2))

    def forward(self, x):
        return super().forward(x) / self.size


@pytest.mark.parametrize(
    ("factory", "steps"),
    [
        (lambda: parametrizations.spectral_norm(nn.Linear(8, 8, bias=False)), 0),
        (lambda: parametrizations.spectral_norm(nn.Linear(8, 8, bias=False)), 30),
        (lambda: nn.utils.spectral_norm(nn.Linear(8, 8, bias=False)), 0),
        (lambda: Scaled(8, 8), 0),
    ],
)
def test_each_members_buffers_suit_its_own_weights(factory, steps):
    agent = et.EnsembleSampling(
        et.ModuleHead(factory, 8, 8, standardize=False), 6, noise_std=1.0, seed=0
    )
    play(agent, steps)
    norms = torch.linalg.matrix_norm(agent.predict(torch.eye(8)).transpose(0, 1), 2)
    assert norms.min() > 0.999 and norms.max() < 1.2  # Power iteration approaches from one side.


@pytest.mark.parametrize("noise_std", [None, 0.1])
def test_large_ids_stay_apart_through_json_replay_and_saving(noise_std, tmp_path):
    head = et.ModuleHead(Shop, arms=2, example=TOKENS)
    agent = et.EnsembleSampling(head, 2, noise_std, seed=0, exploration_floor=0.5)
    x = shoppers(128, first_id=100_000_000)
    x["dense"] = x["dense"] if noise_std is None else 0 * x["dense"]
    best = x["ids"][:, 0] % 2
    for _ in range(6):
        decision = et.Decision.from_json(agent.act(x).to_json())
        agent.update(decision, (decision.action == best).double())
        agent.save(tmp_path / "agent")
        agent = et.load(tmp_path / "agent", head=head)
    assert decision.x[:, :4].tolist() == x["ids"].tolist()
    assert torch.equal(agent.act(x, exploit=True).action, best)


def test_integers_that_float32_would_merge_need_an_example():
    raw = et.ModuleHead(lambda: nn.Linear(1, 2), 1, 2, standardize=False)
    for head in (raw, et.BackboneHead(nn.Identity(), 1, 2)):
        et.EnsembleSampling(head).act([100_000_001.0])
        with pytest.raises(ValueError, match="example= of integers"):
            et.EnsembleSampling(head).act([100_000_001])


def test_only_the_real_inputs_are_standardised():
    seen = []

    def factory():
        module = Shop()
        module.register_forward_pre_hook(lambda _, a, kwargs: seen.append(kwargs), with_kwargs=True)
        return module

    agent, x = et.EnsembleSampling(et.ModuleHead(factory, arms=2, example=TOKENS), 1), shoppers(32)
    agent.observe(x, torch.arange(32) % 2, normal(32))
    agent.predict(x)
    assert torch.equal(seen[-1]["ids"], x["ids"]) and seen[-1]["dense"].mean().abs() < 1e-3


@pytest.mark.parametrize("arms", [2, None])
def test_every_form_of_the_same_rows_gives_the_same(arms):
    def agent(example):
        head = et.ModuleHead(lambda: Shop(arms or 1), arms=arms, example=example)
        return et.EnsembleSampling(head, 2, noise_std=1.0, seed=0)

    x, by_name, by_place = shoppers(3), agent(TOKENS), agent(tuple(TOKENS.values()))
    expected, rows = (
        by_name.predict(x),
        [{n: part[row] for n, part in x.items()} for row in range(3)],
    )
    assert expected.shape == ((3, 2, 2) if arms else (2, 3))
    lists = {name: x[name].tolist() for name in ("dense", "ids")}
    for form in (rows, lists, torch.cat([x["ids"].double(), x["dense"]], 1)):
        assert torch.equal(by_name.predict(form), expected)
    for form in (tuple(x.values()), list(x.values()), [tuple(row.values()) for row in rows]):
        assert torch.equal(by_place.predict(form), expected)
    if not arms:
        assert by_name.predict([x, rows[:2]]).isnan().sum() == 2


def test_a_data_frame_is_matched_to_an_example_by_name():
    class Pair(Shop):
        def forward(self, shop, price):
            return super().forward(shop[:, None], price[:, None].expand(-1, 2))

    agent = et.EnsembleSampling(et.ModuleHead(Pair, arms=2, example={"shop": 0, "price": 0.5}))
    frame = pd.DataFrame({"price": [1.5, 2.5], "shop": [3, 4]})
    assert agent.act(frame).x.tolist() == [[3, 1.5], [4, 2.5]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": [1, 2, 3]}, "pad sequences"),
        ({"ids": [1, 2, 3, 0.5]}, "whole numbers"),
        ({"ids": torch.tensor([1, 2, 3, 2**53 + 1])}, "whole numbers from"),
        ({"ids": [1, 2, 3, 7]}, "cannot take this x"),
        ({"dense": [[0.0, 1.0]] * 2}, "different numbers of rows"),
        ({"dense": [0.0, math.nan]}, "must be finite"),
        ({"mask": [1]}, "must have the example's parts"),
    ],
)
def test_a_bad_row_is_refused_and_leaves_no_trace(change, message):
    head = et.ModuleHead(Shop, arms=2, example=TOKENS)
    agent, clean = (et.EnsembleSampling(head, 2, noise_std=1.0, seed=0) for _ in range(2))
    with pytest.raises(ValueError, match=message):
        agent.observe(TOKENS | change, 0, 1.0)
    for each in (agent, clean):
        each.observe(TOKENS, 0, 1.0)
    assert torch.equal(agent.weights, clean.weights)


@pytest.mark.parametrize(
    "head",
    [
        lambda: et.ModuleHead(Towers, 2, context=3),
        lambda: et.ModuleHead(Joined, 2, context=3),
        lambda: et.BackboneHead(Towers, 2, context=3, trained=True),
    ],
)
def test_two_towers_learn_what_suits_each_user(head):
    agent, items, users = et.EnsembleSampling(head(), 2, seed=0), normal(500, 4, 2), normal(500, 3)
    values, chosen = (items * users[:, None, :2]).sum(2), torch.arange(500) % 4
    agent.observe(items, chosen, values[range(500), chosen], context=users)
    hits = agent.act(items, context=users, exploit=True).action == values.argmax(1)
    assert hits.double().mean() > 0.25 + 10 * math.sqrt(0.25 * 0.75 / 500)


def test_a_context_may_be_an_example_too():
    items, user = shoppers(3)["ids"], {"dense": torch.tensor([0.5, 2.0])}
    backbone = fixed(lambda: Shop(4))
    head = et.BackboneHead(backbone, example={"ids": items[0]}, context=user)
    agent = et.EnsembleSampling(head, noise_std=1.0, seed=0)
    expected = agent.weights @ backbone(items, user["dense"].expand(3, 2)).double().T
    torch.testing.assert_close(agent.predict({"ids": items}, context=user), expected)


def test_a_prior_network_takes_a_head(tmp_path):
    inner = et.ModuleHead(Shop, arms=2, example=TOKENS)
    agent = et.EnsembleSampling(et.PriorNetworkHead(head=inner), 2, seed=0)
    agent.observe(shoppers(8), torch.arange(8) % 2, normal(8))
    trained, frozen = (agent.weights - agent.anchors).chunk(2, 1)
    assert trained.any() and not frozen.any()

    agent = et.EnsembleSampling(et.PriorNetworkHead(head=et.MLPHead(3, 2, (4,))))
    agent.save(tmp_path / "agent")
    assert torch.equal(et.load(tmp_path / "agent").predict([1, 2, 3]), agent.predict([1, 2, 3]))


def test_a_frozen_backbone_runs_once_for_each_row():
    head = et.BackboneHead(fixed(Counting), 3, 2)
    agent = et.EnsembleSampling(head, seed=0)
    Counting.rows.clear()
    play(agent, 40)
    late = [agent.act(x) for x in normal(2, 10, 3, seed=1)]
    agent.update(late[0], torch.zeros(10))
    assert sum(Counting.rows) == 60

    Counting.rows.clear()
    et.simulate(Classification(normal(5, 3), torch.arange(5) % 2), et.agents.ES(head=head), 30, 2)
    assert sum(Counting.rows) <= 6  # One is of zeros, and shows the width.


def frozen_below(seed):
    below = fixed(Counting, seed).requires_grad_(False)
    return et.ModuleHead(lambda: nn.Sequential(below, nn.Linear(4, 2)), 3, 2)


@pytest.mark.parametrize(
    "head", [lambda s: et.BackboneHead(fixed(Counting, s), 3, 2), frozen_below]
)
def test_a_file_has_only_a_checksum_of_the_frozen_weights(head, tmp_path):
    agent, path = et.EnsembleSampling(head(1), seed=0), tmp_path / "agent"
    play(agent, 3)
    agent.save(path)
    assert path.stat().st_size < 4 * 160_000 / 10
    assert play(et.load(path, head=head(1)), 3) == play(agent, 3)
    with pytest.raises(ValueError, match="frozen weights are not those"):
        et.load(path, head=head(2))


def test_frozen_weights_that_a_factory_draws_are_saved_whole(tmp_path):
    agent = et.EnsembleSampling(et.BackboneHead(lambda: nn.Linear(3, 4), 3, 2), seed=0)
    agent.save(tmp_path / "agent")
    other = et.BackboneHead(lambda: [nn.Linear(3, 4), nn.Linear(3, 4)][1], 3, 2)
    loaded = et.load(tmp_path / "agent", head=other)
    assert torch.equal(loaded.predict([1, 2, 3]), agent.predict([1, 2, 3]))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("trained", [False, True])
def test_a_backbone_may_have_been_used_before(trained):
    used = fixed(lambda: Sequence(nn.utils.weight_norm(nn.Linear(4, 4))))
    used(normal(2, 1, 4, 4).float())
    scripted = [] if trained else [torch.jit.script(fixed(perceptron))]
    for backbone in (used, *scripted):
        agent = et.EnsembleSampling(et.BackboneHead(backbone, (1, 4, 4), 2, trained=trained), 2)
        assert len(play(copy.deepcopy(agent), 5)) == 5


def test_an_agent_on_a_module_can_be_pickled():
    agent = et.EnsembleSampling(et.ModuleHead(cnn, (1, 4, 4), 2), 2, seed=0)
    play(agent, 5)
    assert play(pickle.loads(pickle.dumps(agent)), 5) == play(agent, 5)


def test_a_hugging_face_encoder_trains_with_its_default_attention():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=5, intermediate_size=8, **sizes)

    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.out = transformers.BertModel(config), nn.Linear(8, 2)

        def forward(self, **tokens):
            return self.out(self.encoder(**tokens).last_hidden_state[:, 0])

    ids, arms = shoppers(64)["ids"], torch.arange(64) % 2
    x = transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids >= 0).long()})
    head = et.ModuleHead(Text, arms=2, example={name: part[0] for name, part in x.items()})
    agent = et.EnsembleSampling(head, 2, seed=0)
    for arms in (torch.arange(64) % 2, torch.arange(1, 65) % 2):
        agent.observe(x, arms, (arms == ids[:, 0] % 2).double())
    assert torch.equal(agent.act(x, exploit=True).action, ids[:, 0] % 2)


def test_repr_says_what_the_agent_is_made_of():
    head = et.BackboneHead(perceptron, (1, 4, 4), 3, "mlp", trained=True)
    assert repr(et.EnsembleSampling(head, optimizer="AdamW", likelihood="poisson")) == (
        "EnsembleSampling(BackboneHead(Sequential, features=16, arms=3, trained=True, "
        "head=MLPHead(features=2, arms=3, hidden=(64,))), members=10, networks=5, "
        "solver='last-layer', optimizer='AdamW', likelihood='poisson', dtype='float32', "
        "device='cpu')"
    )
    assert repr(et.OnlineAgent(et.agents.UCB1(), 0, 3)) == "OnlineAgent(UCB1, features=0, arms=3)"


HEADS = {
    "linear": lambda: et.LinearHead(16, 2, bias=True),
    "mlp": lambda: et.MLPHead(16, 2, (4,)),
    "random features": lambda: et.RandomFeaturesHead(16, 2, 8),
    "module": lambda: et.ModuleHead(cnn, (1, 4, 4), 2),
    "backbone": lambda: et.BackboneHead(perceptron, (1, 4, 4), 2),
    "prior network": lambda: et.PriorNetworkHead(16, 2),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_default_device_changes_nothing(name, tmp_path):
    x, labels = normal(20, 16), np.arange(20) % 2

    def program():
        agent = et.EnsembleSampling(HEADS[name](), 3, seed=0)
        for row in x[:5]:
            agent.update(agent.act(row), 1.0)
        decision = et.Decision.from_json(agent.act(x, top_k=2).to_json())[:4]
        agent.update(decision, np.ones((4, 2)))
        agent.save(tmp_path / "agent")
        agent = et.load(
            tmp_path / "agent", head=HEADS[name]() if name in ("module", "backbone") else None
        )
        result = et.simulate(Classification(x, labels), agent, 5, 2)
        low, _ = agent.interval(x)
        return agent.predict(x), agent.member(1)(x), head_weights(agent), low, result.regrets

    expected = program()
    with torch.device("meta"):
        found = program()
    assert all(map(torch.equal, found, expected))


def test_a_trained_backbone_learns_whatever_the_size_of_its_outputs():
    labels = torch.arange(200) % 4
    x = 50 + 20 * (normal(200, 16) + 3 * torch.eye(4)[labels].repeat(1, 4))
    head = et.BackboneHead(lambda: perceptron()[:3], 16, 4, trained=True)
    result = et.simulate(Classification(x, labels), et.agents.ES(head=head), 200, 6)
    assert result.regret + 3 * result.regret_se < 0.75 * 200 / 2


@pytest.mark.parametrize("solver", [None, {"learning_rate": 0.02}])
def test_pretrained_weights_take_small_steps_unless_a_rate_is_given(solver):
    trained = fixed(lambda: nn.Linear(16, 8))
    head = et.ModuleHead(lambda: nn.Sequential(trained, nn.Linear(8, 2)), 16, 2)
    agent = et.EnsembleSampling(head, solver=solver, seed=0)
    play(agent, 4)  # Adam's first step is as long as its rate.
    moved = (head_weights(agent) - head_anchors(agent))[:, :136].abs().max()
    assert moved == pytest.approx(0.02 if solver else 0.0004, rel=0.01)


def test_a_single_network_with_batch_norm_can_be_saved(tmp_path):
    for head in (HEADS["module"](), et.BackboneHead(cnn, (1, 4, 4), 2, trained=True)):
        agent = et.EnsembleSampling(head, 1, seed=0)
        agent.save(tmp_path / "agent")
        assert play(et.load(tmp_path / "agent", head=head), 5) == play(agent, 5)


def test_verify_takes_a_network_with_batch_norm():
    assert et.verify(HEADS["module"](), solver="last-layer", steps=12).within(1e-8)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 3, sparse=True, max_norm=1.0)
        self.gru, self.out = nn.GRU(3, 3, batch_first=True), nn.Linear(3, 1)

    def forward(self, ids, length):
        packed = nn.utils.rnn.pack_padded_sequence(self.table(ids), length, True, False)
        return self.out(self.gru(packed)[1][0])


@pytest.mark.parametrize("noise_std", [None, 1.0])
@pytest.mark.parametrize("kind", [et.ModuleHead, et.BackboneHead])
def test_a_module_sees_no_row_that_is_made_up_and_predicting_changes_nothing(kind, noise_std):
    row = torch.tensor([1, 2, 0]), torch.tensor(2)
    agent = et.EnsembleSampling(kind(Packed, example=row), 2, noise_std, seed=0)
    before = head_weights(agent)
    decisions = [agent.act([[row], [row, row]]) for _ in range(3)]
    assert torch.equal(head_weights(agent), before)
    for decision in decisions:
        agent.update(decision, [0.0, 1.0])
    assert not torch.equal(head_weights(agent), before)


def test_a_list_of_lists_is_rows_and_a_number_may_be_a_row():
    class Sum(nn.Embedding):
        def forward(self, *ids):
            return sum(map(super().forward, ids))

    pairs = et.EnsembleSampling(et.ModuleHead(lambda: Sum(5, 2), arms=2, example=(0, 0)))
    assert pairs.act([[1, 2], [3, 4]]).x.tolist() == [[1, 2], [3, 4]]
    assert pairs.act(([1, 2], [3, 4])).x.tolist() == [[1, 3], [2, 4]]
    ids = et.EnsembleSampling(et.ModuleHead(lambda: Sum(5, 2), arms=2, example=0), solver="adam")
    assert ids.act(3).x.tolist() == [3] and ids.act(torch.tensor([3, 4])).x.tolist() == [[3], [4]]
    with pytest.raises(ValueError, match="cannot take this x"):
        ids.update(et.Decision(0, 1.0, np.array([7.0])), 1.0)
    ids.update(ids.act(3), 1.0)


def test_inputs_that_would_be_lost_are_refused():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x * mask) / mask.sum(1, keepdim=True)

    with pytest.raises(ValueError, match="any mask has a 1"):
        et.ModuleHead(lambda: Masked(2, 1), example=(torch.ones(2), torch.zeros(2)))
    with pytest.raises(ValueError, match="must differ"):
        et.ModuleHead(Towers, example={"id": 0}, context={"id": 0})


class Photo(nn.Module):
    """Its images have their two channels last, and come with two numbers of other kinds."""

    def __init__(self):
        super().__init__()
        self.body, self.out = nn.Conv2d(2, 1, 2), nn.Linear(6, 2)

    def forward(self, image, facts):
        return self.out(torch.cat([self.body(image.permute(0, 3, 1, 2)).flatten(1), facts], 1))


@pytest.mark.parametrize("wrap", [lambda head: head, lambda head: et.PriorNetworkHead(head=head)])
def test_an_image_is_standardised_by_channel_and_other_inputs_by_column(wrap):
    image = (normal(64, 3, 3, 2, seed=1) * normal(3, 3, 2, seed=2) + normal(3, 3, 2)).clamp(-2, 2)
    image, facts = image * torch.tensor([1, 255]), normal(64, 2).tanh() * torch.tensor([1, 1000])
    image[:, 0, 0] = 0
    agent = et.EnsembleSampling(wrap(et.ModuleHead(Photo, example=(image[0], facts[0]), arms=2)))
    agent.observe((image, facts), torch.arange(64) % 2, normal(64))

    seen = agent._agent.model.loss.scaler.embed(torch.cat([image.flatten(1), facts], 1)[None])[0]
    for found, given in ((seen[:, :18].reshape(-1, 2), image.view(-1, 2)), (seen[:, 18:], facts)):
        expected = (given - given.mean(0)) / given.std(0, correction=0)
        torch.testing.assert_close(found, expected.float())


def test_columns_of_a_table_keep_their_own_scales_under_a_one_dimensional_convolution():
    head = et.ModuleHead(lambda: nn.Sequential(nn.Conv1d(1, 2, 2), nn.Flatten()), (1, 2), arms=2)
    agent, table = et.EnsembleSampling(head), normal(64, 1, 2).tanh() * torch.tensor([1, 1000])
    agent.observe(table, torch.arange(64) % 2, normal(64))
    seen = agent._agent.model.loss.scaler.embed(table.transpose(0, 1))[0]
    assert seen.std(0, correction=0).tolist() == pytest.approx([1, 1])


def test_a_subclass_of_linear_may_take_inputs_of_another_width():
    class Doubling(nn.Linear):
        def forward(self, x):
            return super().forward(torch.cat([x, x.square()], 1))

    agent = et.EnsembleSampling(et.ModuleHead(lambda: Doubling(2, 1), 1, 1), 2, seed=0)
    agent.observe(x := normal(64, 1), [0] * 64, x[:, 0] ** 2)
    assert agent.predict([2.0]).mean() > agent.predict([0.0]).mean() + 2
