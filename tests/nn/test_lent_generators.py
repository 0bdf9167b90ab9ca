"""A factory that builds on a GPU leaves its generator alone. A CPU generator stands in for it."""

import pytest
import torch
from torch import nn

import ensemble_torch as et


@pytest.fixture
def gpu(monkeypatch):
    """A function that starts the pretended CUDA, as its first use does, and gives its generator."""
    generator, started = torch.Generator().manual_seed(7), []
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(started))

    def start():
        started.append(True)
        return generator

    return start


def layer(gpu):
    module = nn.Linear(2, 1)
    nn.init.normal_(module.weight, generator=gpu())
    return module


@pytest.mark.parametrize("kind", [et.ModuleHead, et.BackboneHead])
@pytest.mark.parametrize("earlier_draws", [0, 3])
def test_a_gpus_generator_is_put_back(gpu, kind, earlier_draws):
    untouched = torch.Generator().manual_seed(7)
    if earlier_draws:
        for generator in gpu(), untouched:
            torch.rand(earlier_draws, generator=generator)
    kind(lambda: layer(gpu), 2)
    assert torch.equal(gpu().get_state(), untouched.get_state())


def test_the_prior_does_not_depend_on_a_gpus_generator(gpu):
    first = et.ModuleHead(lambda: layer(gpu), 2).priors()["weight"].std
    gpu().manual_seed(8)
    assert et.ModuleHead(lambda: layer(gpu), 2).priors()["weight"].std == first


def test_the_seed_sets_members_that_are_built_on_an_apple_gpu(monkeypatch):
    apple = torch.Generator().manual_seed(7)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: apple)
    before = apple.get_state()
    first, again, other = (
        et.nn.Ensemble(lambda: layer(lambda: apple), 2, seed=seed).module.weight
        for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(apple.get_state(), before)


def test_a_backbone_that_draws_on_a_gpu_is_refused(gpu):
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand(x.shape, generator=gpu())

    with pytest.raises(ValueError, match="must not draw random numbers"):
        et.BackboneHead(Noisy(), 2)
