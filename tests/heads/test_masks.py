"""A real input that is only ever 0 or 1 reaches the user's module as it is."""

import pytest
import torch
from test_module_heads import normal
from torch import nn

import ensemble_torch as et
from ensemble_torch.model.tuning import scales


class Pool(nn.Module):
    """The mean over the tokens that the mask lets through."""

    def __init__(self):
        super().__init__()
        self.token, self.out = nn.Linear(1, 4), nn.Linear(4, 1)

    def forward(self, values, mask):
        states = self.token(values[..., None]).tanh() * mask[..., None]
        return self.out(states.sum(1) / mask.sum(1, keepdim=True).clamp(min=1))


FORMS = {
    "dict": lambda values, mask: {"values": values, "mask": mask},
    "tuple": lambda values, mask: (values, mask),
    "booleans": lambda values, mask: (values, mask.bool()),
}


def moved_by_masked_tokens(form, rows, **settings):
    values, arrange = 100 + normal(rows, 4), FORMS[form]
    mask = (torch.arange(4) <= torch.arange(rows)[:, None] % 4).double()  # The first is always 1.
    head = et.ModuleHead(Pool, arms=1, example=arrange(values[0], mask[0]))
    agent = et.EnsembleSampling(head, 2, seed=0, **settings)
    agent.observe(arrange(values, mask), [0] * rows, (values * mask).sum(1) / mask.sum(1))
    before, after = (agent.predict(arrange(v, mask)) for v in (values, values + 1 - mask))
    return (before - after).abs().max()


@pytest.mark.parametrize("settings", [{}, {"solver": "adam"}, {"forgetting": 0.05}])
@pytest.mark.parametrize("form", FORMS)
def test_a_masked_token_changes_nothing(form, settings):
    assert moved_by_masked_tokens(form, 40, **settings) < 1e-4


@pytest.mark.parametrize("rows", [1, 3])
def test_that_holds_from_the_first_row(rows):
    assert moved_by_masked_tokens("dict", rows) < 1e-4


def test_a_standardised_mask_would_be_found(monkeypatch):
    monkeypatch.setattr(scales, "keep_masks", lambda found, *_: found)
    assert moved_by_masked_tokens("dict", 40) > 0.01


def seen_by(kind, layer, x, **settings):
    seen = []

    def factory():
        module = nn.Sequential(layer(), nn.Flatten(), nn.Linear(4, 1))
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].double()))
        return module

    agent = et.EnsembleSampling(kind(factory, tuple(x.shape[1:]), 1, **settings), 2, seed=0)
    agent.observe(x, [0] * len(x), normal(len(x)))
    agent.predict(x)
    return seen[-1]


def test_only_the_columns_of_zeros_and_ones_are_left_alone():
    gate = (torch.arange(64) % 4 == 0).double()
    x = torch.stack([gate, torch.ones(64), 5 + 2 * gate, 50 + normal(64)], 1)
    seen = seen_by(et.ModuleHead, nn.Identity, x)
    assert torch.equal(seen[:, :2], x[:, :2]) and seen[:, 2:].mean(0).abs().max() < 0.1


def test_an_images_channel_is_a_mask_as_a_whole():
    x = (normal(64, 2, 2, 2) > 0).double()
    x[:, 1, 0] *= 9  # Its other pixels are only 0 or 1, but must keep the channel's one scale.
    seen = seen_by(et.ModuleHead, lambda: nn.Conv2d(2, 1, 1), x)
    assert torch.equal(seen[:, 0], x[:, 0]) and len(seen[:, 1].unique()) == 3
    assert seen[:, 1].mean().abs() < 0.1
