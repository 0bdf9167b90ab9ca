"""Heads from the user's modules, shared backbones and prior networks."""

import math

import pytest
import torch
from peek import head_anchors, head_weights
from torch import nn

import ensemble_torch as et
from ensemble_torch.environments import Classification
from ensemble_torch.nn.global_random import seeded
from ensemble_torch.online import saving
from ensemble_torch.storage import files

IMAGE = (1, 4, 4)


def convolution():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.Flatten())


def network():
    return nn.Sequential(convolution(), nn.Linear(16, 2))


def fixed(factory, seed=1):
    with seeded(seed):
        return factory()


def normal(*shape, seed=0):
    return et.Streams(seed).open("test").normal(*shape)


HEADS = {
    "module": lambda: et.ModuleHead(network, IMAGE, 2),
    "frozen backbone": lambda: et.BackboneHead(convolution, IMAGE, 2),
    "frozen backbone, mlp": lambda: et.BackboneHead(convolution, IMAGE, 2, head="mlp"),
    "trained backbone": lambda: et.BackboneHead(convolution, IMAGE, 2, trained=True),
    "trained backbone, mlp": lambda: et.BackboneHead(convolution, IMAGE, 2, "mlp", trained=True),
    "prior network": lambda: et.PriorNetworkHead(16, 2),
    "prior module": lambda: et.PriorNetworkHead(IMAGE, 2, {"kind": "module", "factory": network}),
}
every_head = pytest.mark.parametrize("name", HEADS)


def play(agent, steps, seed=0):
    actions = []
    for x in normal(steps, agent.features, seed=seed):
        decision = agent.act(x)
        agent.update(decision, float(decision.action == (x[0] > 0)))
        actions.append(decision.action)
    return actions


@every_head
def test_learns_to_tell_bright_images_from_dark(name):
    labels = torch.arange(200) % 2
    images = normal(200, 16) + 4 * labels[:, None] - 2
    agent = et.agents.ES(members=3, head=HEADS[name]())
    steps, runs = 80, 3
    result = et.simulate(Classification(images, labels), agent, steps, runs)
    assert result.regret < steps / 2 - 5 * math.sqrt(steps / 4 / runs)


@every_head
def test_goes_on_bit_for_bit_after_loading_and_leaves_global_state(name, tmp_path):
    before = torch.get_rng_state()
    agent = et.EnsembleSampling(HEADS[name](), members=3, seed=0)
    play(agent, 5)
    assert agent.add_arm() == 2
    agent.save(tmp_path / "agent")
    loaded = et.load(tmp_path / "agent", head=None if name == "prior network" else HEADS[name]())
    assert play(loaded, 5, seed=1) == play(agent, 5, seed=1)
    assert torch.equal(head_weights(loaded), head_weights(agent))
    assert agent.predict(normal(16)).shape == (3, 3)
    assert torch.equal(torch.get_rng_state(), before)


@every_head
def test_runs_are_independent(name):
    def first_run(other_reward):
        model = et.Model(HEADS[name](), 2, et.Streams(0), members=2)
        for step, x in enumerate(normal(4, 2, 1, 16)):
            reward = torch.tensor([[step], [other_reward * step**2]], dtype=torch.float64)
            model.learn(x, torch.zeros(2, 1, dtype=torch.long), reward)
        return model.acting.outputs(x)[0]

    assert torch.equal(first_run(1.0), first_run(-5.0))


def test_scores_candidates_through_a_lazy_module():
    head = et.ModuleHead(lambda: nn.Sequential(convolution(), nn.LazyLinear(1)), IMAGE)
    agent = et.EnsembleSampling(head, 3, seed=0)
    agent.update(agent.act(normal(5, *IMAGE)), 1.0)
    assert agent.predict(normal(7, *IMAGE)).shape == (3, 7)


def test_the_prior_is_the_modules_initialisation():
    def factory():
        return nn.Sequential(nn.Linear(48, 40, bias=False), nn.LayerNorm(40), nn.Linear(40, 1))

    agent = et.EnsembleSampling(et.ModuleHead(factory, 48), 8, noise_std=1.0, seed=0)
    first, gain = agent.anchors[:, :1920], agent.anchors[:, 1920:1960]
    assert first.std() * math.sqrt(3 * 48) == pytest.approx(1, abs=5 / math.sqrt(first.numel()))
    assert (gain == 1).all()


@pytest.mark.parametrize("settings", [{}, {"solver": "adam"}, {"noise_std": 1.0}])
def test_a_network_starts_as_it_was_built_and_has_the_prior_that_an_ensemble_finds(settings):
    def factory():
        module = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        nn.init.orthogonal_(module[0].weight)
        nn.init.normal_(module[0].bias, std=0.01).detach()[:4] += 3  # As for a forget gate.
        return module

    head = et.ModuleHead(factory, 8)
    start = et.EnsembleSampling(head, seed=0, **settings).member(1).state_dict()
    torch.testing.assert_close(start["0/weight"] @ start["0/weight"].T, torch.eye(8))
    assert start["0/bias"].tolist() == pytest.approx([3] * 4 + [0] * 4, abs=0.05)
    stds = head.priors()["0.bias"].std, et.nn.Ensemble(factory)._initial_stds()[1]
    assert stds == pytest.approx([0.01] * 2, rel=4 / math.sqrt(2 * 56))


def test_members_start_as_far_apart_whatever_the_modules_scale():
    def spread(gain):
        def factory():
            first = nn.Linear(4, 16, bias=False)
            nn.init.normal_(first.weight, std=gain)
            return nn.Sequential(first, nn.ReLU(), nn.Linear(16, 1, bias=False))

        model = et.Model(et.ModuleHead(factory, 4), 1, et.Streams(0))
        return model.acting.outputs(normal(1, 5, 4)).std()

    torch.testing.assert_close(spread(0.001), spread(1.0))


@pytest.mark.parametrize("head", [HEADS["module"](), et.MLPHead(16, 2, (5, 3)), et.LinearHead(16)])
def test_the_output_layer_multiplies_the_last_hidden_one(head):
    model = et.Model(head, 2, et.Streams(0), members=3, solver="adam")
    x, weights = normal(2, 5, 16), model.solver.weights
    layer = torch.cat([weights[n].reshape(2, 3, head.outputs, -1) for n in head.per_arm], 3)
    hidden = model.head.last_hidden(weights, model.acting.embed(x))
    torch.testing.assert_close(hidden @ layer.mT, model.acting.outputs(x))


def reused():
    layer, twin = nn.Linear(16, 16), nn.Linear(16, 16)
    twin.weight = layer.weight
    return nn.Sequential(nn.Flatten(), layer, nn.Tanh(), layer, twin, nn.Linear(16, 2))


def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(16, 2))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("factory", [network, reused, attention])
def test_each_member_is_the_users_module_with_its_own_weights(factory):
    agent = et.EnsembleSampling(et.ModuleHead(factory, IMAGE, 2, standardize=False), 3, 1.0, seed=0)
    play(agent, 2)
    images, module = normal(5, *IMAGE).float(), fixed(factory)
    for member, weights in enumerate(agent.weights):
        nn.utils.vector_to_parameters(weights, module.parameters())
        torch.testing.assert_close(agent.predict(images)[:, member].float(), module(images))


@pytest.mark.parametrize("trained", [False, True])
def test_a_layer_that_works_in_place_leaves_the_input_alone(trained):
    backbone = fixed(lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(2, 3)).double())
    agent = et.EnsembleSampling(et.BackboneHead(backbone, 2, 2, trained=trained), dtype="float64")
    assert agent.act([-1.0, 2.0]).x.tolist() == [-1.0, 2.0]


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


def batch_statistics():
    return nn.BatchNorm1d(2, track_running_stats=False)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x[:, None])[0]


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 2), batch_statistics()), "track statistics"),
        (lambda: Recurrent(4, 2), "batch_first=True"),
        (lambda: nn.GRU(4, 2), "pool a sequence"),
        (lambda: nn.Embedding(9, 2), "as example="),
        (lambda: Noisy(4, 2), "must not draw random numbers"),
        (lambda: nn.Linear(3, 2), r"does not take rows of shape \(4,\)"),
        (lambda: nn.Linear(4, 3), "must give 2 outputs"),
        (lambda: fixed(lambda: nn.Linear(4, 2)), "same weights every time"),
        (fixed(lambda: nn.Linear(4, 2)), "returns a new torch.nn.Module"),
        (nn.Linear, "function of no arguments"),
        ("missing.py:net", "cannot load the factory"),
    ],
)
def test_refuses_a_module_that_cannot_serve(factory, message):
    before = torch.get_rng_state()
    with pytest.raises(ValueError, match=message):
        et.ModuleHead(factory, 4, 2)
    assert torch.equal(torch.get_rng_state(), before)


def test_refuses_a_random_backbone_and_an_inner_head_of_another_shape():
    with pytest.raises(ValueError, match="must not draw random numbers"):
        et.BackboneHead(lambda: Noisy(4, 2), 4, 2)
    with pytest.raises(ValueError, match="must have 16 features and arms=2"):
        et.BackboneHead(convolution, IMAGE, 2, head={"kind": "linear", "arms": 3})


def test_a_linear_head_on_a_frozen_backbone_gets_the_exact_update():
    backbone = fixed(lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh()).double())
    on_top = et.EnsembleSampling(et.BackboneHead(backbone, 3, 2), noise_std=0.5, seed=0)
    assert backbone.training
    plain = et.EnsembleSampling(et.LinearHead(4, 2), noise_std=0.5, seed=0)
    x, actions, rewards = normal(20, 3), torch.arange(20) % 2, normal(20, seed=1)
    on_top.observe(x, actions, rewards)
    plain.observe(backbone.eval()(x), actions, rewards)
    torch.testing.assert_close(on_top.weights, plain.weights, rtol=0, atol=1e-12)


def test_a_trained_backbone_starts_as_given_and_moves_as_one():
    backbone = fixed(convolution)
    given = nn.utils.parameters_to_vector(backbone.parameters()).detach()
    agent = et.EnsembleSampling(et.BackboneHead(backbone, IMAGE, 2, trained=True), 3, seed=0)
    assert (head_weights(agent)[:, : len(given)] == given).all()
    play(agent, 5)
    shared = head_weights(agent)[:, : len(given)]
    assert (shared == shared[0]).all() and (shared[0] != given).any()
    assert torch.equal(nn.utils.parameters_to_vector(backbone.parameters()), given)


def test_a_saved_agent_holds_the_weights_of_a_trained_backbone(tmp_path):
    def head(seed):
        return et.BackboneHead(fixed(convolution, seed), IMAGE, 2, trained=True)

    agent = et.EnsembleSampling(head(1), seed=0)
    play(agent, 3)
    agent.save(tmp_path / "agent")
    loaded = et.load(tmp_path / "agent", head=head(2))
    assert play(loaded, 3) == play(agent, 3)
    assert torch.equal(head_weights(loaded), head_weights(agent))


def test_a_prior_network_never_moves_and_is_all_there_is_at_first():
    agent = et.EnsembleSampling(et.PriorNetworkHead(16, 2), noise_std=1.0, seed=0)
    tripled = et.EnsembleSampling(et.PriorNetworkHead(16, 2, scale=3), noise_std=1.0, seed=0)
    assert agent.predict(normal(16)).std() > 0
    torch.testing.assert_close(3 * agent.predict(normal(16)), tripled.predict(normal(16)))
    play(agent, 10)
    trained, frozen = (agent.weights - agent.anchors).chunk(2, 1)
    assert trained.any() and not frozen.any()


def test_a_linear_prior_network_is_an_anchor_by_other_means():
    prior = {"prior_mean": [1.0, -1.0], "prior_cov": [[2.0, 0.5], [0.5, 1.0]]}
    head = et.PriorNetworkHead(2, head={"kind": "linear", **prior})
    additive = et.EnsembleSampling(head, 4, 0.5, "newton", seed=0)
    anchors = sum(additive.anchors.chunk(2, 1))
    anchored = et.EnsembleSampling(et.LinearHead(2, **prior), 4, 0.5, seed=0, anchors=anchors)
    for agent in (additive, anchored):
        agent.observe(normal(6, 1, 2), [0] * 6, normal(6, seed=1))
    torch.testing.assert_close(additive.predict(torch.eye(2)), anchored.predict(torch.eye(2)))


def test_loading_never_runs_a_named_factory(tmp_path):
    (tmp_path / "nets.py").write_text("import torch\ndef net(): return torch.nn.Linear(4, 2)")
    module = {"kind": "module", "factory": f"{tmp_path}/nets.py:net"}
    path = tmp_path / "agent"
    et.EnsembleSampling(et.PriorNetworkHead(4, 2, module)).save(path)
    with pytest.raises(ValueError, match="pass load a head="):
        et.load(path)

    header, tensors, version = files.read(path, "agent", saving.VERSION)
    header["head"] = {"kind": "prior-network", "features": 4, "arms": 2, "head": module}
    files.write(path, "agent", version, header, tensors)
    with pytest.raises(ValueError, match="names code"):
        et.load(path)


def test_a_shape_must_fit_the_task():
    agent = et.agents.ES(head={"kind": "module", "factory": network, "features": IMAGE})
    with pytest.raises(ValueError, match="needs features=3"):
        et.simulate(Classification(normal(2, 3), [0, 1]), agent, 1)


@pytest.mark.parametrize(
    ("width", "ending", "noise_std", "solver"),
    [
        (8, nn.Identity, None, "LastLayer"),
        (8, nn.Identity, 1.0, "Adam"),
        (8, nn.Tanh, None, "LastLayer"),
        (300, nn.Identity, None, "LastLayer"),
    ],
)
def test_any_last_layer_is_solved_exactly_by_default(width, ending, noise_std, solver):
    def module():
        return nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 3), ending())

    agent = et.EnsembleSampling(et.ModuleHead(module, 2, 3), noise_std=noise_std)
    assert type(agent._model.solver).__name__ == solver
    assert head_weights(agent).shape == head_anchors(agent).shape == (10, 6 * width + 3)
