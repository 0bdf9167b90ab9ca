"""Each numeric column of an MLP passes through a learned curve."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import ensemble_torch as et
from ensemble_torch.heads import curves


def table(rows, columns=4, seed=0):
    """The second column has two values. The reward is 1 in a narrow band of the first."""
    x = np.random.default_rng(seed).uniform(-1, 1, size=(rows, columns))
    x[:, 1] = x[:, 1] > 0
    return x, np.zeros(rows, int), (abs(x[:, 0] - 0.3) < 0.15).astype(float)


def curved(agent):
    return agent._model.solver.stepping.weights[curves.CURVED][0, 0].tolist()


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize("mask", [[1, 1, 1], [1, 0, 1]])
def test_a_curve_is_the_identity_plus_an_interpolated_line(mask, as_array):
    random = np.random.default_rng(0)
    rises, x = random.normal(size=(2, 3, curves._PIECES)), 2 * random.normal(size=(50, 4))
    knots, expected = np.linspace(-1, 1, curves._PIECES + 1) * curves._REACH, np.stack([x, x])
    for member, column in np.ndindex(2, 3):
        heights = np.r_[0, rises[member, column].cumsum()] - rises[member, column].sum() / 2
        expected[member, :, column] += mask[column] * np.interp(x[:, column], knots, heights)
    weights = {"rises": torch.tensor(rises)[None], "curved": torch.tensor([[mask] * 2]).bool()}
    rows = x[None] if as_array else torch.tensor(x)[None]
    found = curves.bend(weights, rows, curves.locate(weights, rows))
    np.testing.assert_allclose(found.mT, expected, atol=0.005)  # The last piece ends just short.


def test_the_backward_pass_is_autograds_when_runs_curve_different_columns():
    head, torch_random = et.MLPHead(3, 2, (5, 4), "tanh"), torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=torch_random, dtype=torch.float64)

    head.setup(2, 3, None, torch.float64, user_units=False)
    weights = {n: normal(2, 3, *p.mean.shape).requires_grad_() for n, p in head.priors().items()}
    mask = {"curved": torch.tensor([[True, False, True], [False, False, True]])[:, None]}
    mask["curved"] = mask["curved"].expand(-1, 3, -1)
    x, arm = head.embed(normal(2, 30, 3)), (normal(2, 30) > 0).long()
    et.heads.played(head.forward(weights | mask, x), arm).square().mean(2).sum().backward()
    gradients = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    with torch.no_grad():
        head.backprop()(weights | mask, gradients, x, arm, lambda output: 2 * output)
    torch.testing.assert_close(gradients, {name: own.grad for name, own in weights.items()})
    assert (gradients["rises"].abs().sum(3) > 0).equal(mask["curved"])


def test_curves_learn_a_narrow_band_better():
    x, _, truth = table(2000, seed=99)
    gains = []
    for seed in range(4):
        agents = [et.EnsembleSampling(et.MLPHead(4, 1, curves=c), seed=seed) for c in (False, True)]
        for agent in agents:
            agent.observe(*table(1000, seed=seed))
        plain, own = (np.mean((a.predict(x).mean(1)[:, 0].numpy() - truth) ** 2) for a in agents)
        gains.append(np.log(plain / own))
    assert np.mean(gains) > 4 * np.std(gains, ddof=1) / 2


@pytest.mark.parametrize("solver", ["last-layer", "adam", "sgd"])
def test_only_a_few_many_valued_columns_are_curved(solver):
    x, arms, rewards = table(40, 200)
    wide, mixed = (et.EnsembleSampling(et.MLPHead(200, 1), solver=solver, seed=0) for _ in range(2))
    wide.observe(x, arms, rewards)
    mixed.observe(np.c_[x[:, :3], x[:, 3:] > 0], arms, rewards)
    assert not any(curved(wide)) and curved(mixed) == [True, False, True] + [False] * 197


def test_beyond_the_rows_a_member_is_as_straight_as_without_curves():
    agent = et.EnsembleSampling(et.MLPHead(4, 1), seed=0)
    agent.observe(*table(300))
    far = agent.predict(np.outer([1000, 2000, 3000], [1, 0, 0, 0]))[..., 0]
    torch.testing.assert_close(far[1], (far[0] + far[2]) / 2, rtol=1e-3, atol=0.05)
    assert far[2].std() > 2 * far[0].std() > 100 * agent.predict(table(9)[0]).std(1).max()


def test_the_default_has_curves_unless_the_model_is_the_users():
    class Own(et.MLPHead):
        def forward(self, weights, x):
            return super().forward(weights, x).tanh()

    def has_curves(head, **settings):
        return "rises" in et.EnsembleSampling(head, **settings)._model.loss.priors

    assert has_curves(et.MLPHead(2, 2)) and has_curves(et.MLPHead(2, 2), noise_std=1)
    assert has_curves(et.MLPHead(2, 2, prior_cov=1, curves=True), noise_std=1)
    assert not has_curves(et.MLPHead(2, 2, prior_cov=1), noise_std=1)
    assert not any(map(has_curves, [Own(2, 2), et.MLPHead(2, 2, ()), et.MLPHead(2, curves=False)]))
    with pytest.raises(ValueError, match="need a hidden layer"):
        et.MLPHead(2, 2, (), curves=True)


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        (et.MLPHead(4, 2, (8,)), {}),
        (et.MLPHead(4, 2, (8,)), {"likelihood": "bernoulli"}),
        (et.MLPHead(4, 2, (8,)), {"optimizer": torch.optim.Adam}),
        (et.MLPHead(4, 2, (2,)), {"solver": "newton", "members": 2}),
        (et.PriorNetworkHead(head=et.MLPHead(4, 2, (8,))), {}),
        (et.BackboneHead(nn.Identity(), 4, 2, "mlp"), {"noise_std": 0.3}),
    ],
)
def test_curves_last_through_new_arms_copies_and_members(head, settings):
    agent, (x, *_) = et.EnsembleSampling(head, seed=0, **settings), table(5, seed=1)
    agent.observe(*table(12))
    agent.add_arm()
    agent.save(file := io.BytesIO())
    own = {"head": head} if isinstance(head, et.BackboneHead) else {}
    own |= {name: settings[name] for name in settings.keys() & {"optimizer"}}
    twins = copy.deepcopy(agent), et.load(io.BytesIO(file.getvalue()), **own)
    for each in (agent, *twins):
        each.observe(*table(6, seed=2))
    assert curved(agent) == [True, False, True, True]
    assert all(torch.equal(agent.predict(x), twin.predict(x)) for twin in twins)
    member = torch.vmap(agent.member(1))(torch.tensor(x)).detach()
    torch.testing.assert_close(member, agent.predict(x)[:, 1], atol=1e-4, rtol=1e-4)
