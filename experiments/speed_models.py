"""Training steps of eight kinds of ensemble, as `et.nn.Ensemble` and as a loop over modules."""

import copy
import importlib.util
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

import ensemble_torch as et

Step = Callable[[], object]
_WORDS = 5000


class Model(NamedTuple):
    factory: Callable[[], nn.Module]
    members: int
    batch: tuple[int, ...]
    is_bfloat16: bool = False
    needs: str = "torch"
    """The package without which it is left out."""


def mlp(*widths: int) -> nn.Module:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        layers.extend([nn.Linear(inputs, outputs), nn.ReLU()])
    return layers.append(nn.Linear(widths[-1], 1))


def cnn() -> nn.Module:
    layers = nn.Sequential()
    for inputs, outputs in pairwise([3, 32, 64, 64]):
        convolution = nn.Conv2d(inputs, outputs, 3, padding="same")
        layers.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)])
    return layers.extend([nn.Flatten(), nn.Linear(64 * 4 * 4, 1)])


class Pooled(nn.Module):
    """A linear layer on the mean of an encoder's tokens."""

    def __init__(self, encoder: nn.Module, width: int) -> None:
        super().__init__()
        self.encoder, self.readout = encoder, nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.encoder(x)
        return self.readout(getattr(tokens, "last_hidden_state", tokens).mean(1))


def transformer() -> nn.Module:
    block = nn.TransformerEncoderLayer(d_model=64, nhead=4, dim_feedforward=256, batch_first=True)
    return Pooled(nn.TransformerEncoder(block, num_layers=2), 64)


def resnet() -> nn.Module:
    return importlib.import_module("torchvision.models").resnet18(num_classes=1)


@cache
def untrained_minilm() -> nn.Module:
    import transformers

    config = transformers.BertConfig(
        vocab_size=_WORDS, hidden_size=384, num_hidden_layers=6, intermediate_size=1536
    )
    return transformers.BertModel(config, add_pooling_layer=False)


def lora() -> nn.Module:
    import peft

    config = peft.LoraConfig(target_modules=["query", "value"])
    return Pooled(peft.get_peft_model(copy.deepcopy(untrained_minilm()), config), 384)


MODELS = {
    "10 small MLPs": Model(partial(mlp, 9, 64), 10, (32, 9)),
    "30 MLPs": Model(partial(mlp, 100, 256, 256), 30, (256, 100)),
    "10 CNNs": Model(cnn, 10, (32, 3, 32, 32)),
    "10 CNNs, in bfloat16": Model(cnn, 10, (32, 3, 32, 32), True),
    "10 small transformers": Model(transformer, 10, (32, 16, 64)),
    "10 small transformers, in bfloat16": Model(transformer, 10, (32, 16, 64), True),
    "5 ResNet-18s, in bfloat16": Model(resnet, 5, (64, 3, 32, 32), True, "torchvision"),
    "10 LoRA adapters, in bfloat16": Model(lora, 10, (16, 64), True, "peft"),
}


def training_step(model: Model, device: torch.device, is_ours: bool) -> Step:
    """Returns one Adam step. The loop has neither perturbations nor anchors, which flatters it."""
    x = torch.randint(_WORDS, model.batch) if model.factory is lora else torch.randn(model.batch)
    x, y, ids = (part.to(device) for part in (x, torch.randn(len(x), 1), torch.arange(len(x))))
    if is_ours:
        members = et.nn.Ensemble(model.factory, model.members).to(device)
    else:
        members = nn.ModuleList([model.factory() for _ in range(model.members)]).to(device)
    trained = [weight for weight in members.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(trained, fused=True, capturable=device.type == "cuda")

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, model.is_bfloat16, cache_enabled=False):
            if is_ours:
                loss = members.loss(members(x), y, ids, rows=10_000)
            else:
                loss = sum(nn.functional.mse_loss(member(x), y) for member in members)
        loss.backward()
        optimizer.step()

    return step


def as_graph(step: Step) -> Step:
    """Captures a step as a CUDA graph, after warming it up on a stream of its own."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def repeated(step: Step, device: torch.device, count: int) -> Callable[[], int]:
    """Returns work that takes `count` steps and waits for the device. It is warmed up first."""

    def work(steps: int = count) -> int:
        for _ in range(steps):
            step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return steps

    work(2)
    return work
