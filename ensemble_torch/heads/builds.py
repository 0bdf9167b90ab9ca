"""Tries out a user's module, to find what it is made of and to refuse one that cannot serve.

Call whatever builds or runs a module here under `seeded`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ensemble_torch import _kinds
from ensemble_torch.gaussian import Gaussian
from ensemble_torch.heads.base import Weights
from ensemble_torch.heads.layout import Layout
from ensemble_torch.heads.user_module import Factory, UserModule
from ensemble_torch.nn import building
from ensemble_torch.nn.global_random import other_states, torch_states
from ensemble_torch.nn.prior import initial_law
from ensemble_torch.nn.replica import Replica

_OTHER_FORMS = ', or its name as "file.py:name"'


def layouts_of(features: Any, example: Any, context: Any) -> list[Layout]:
    """Returns the layout of x, followed by that of the context if there is one."""
    if features is None and example is None:
        raise ValueError("give the shape of one row as features, or one row itself as example=")
    own = Layout.of_shape("features", features) if example is None else Layout("example", example)
    if features is not None and Layout.of_shape("features", features).size != own.size:
        raise ValueError(f"the example has {own.size} numbers, but features is {features}")
    has_context = not (context is None or (type(context) is int and not context))
    layouts = [own, Layout.of("context", context)] if has_context else [own]
    keys = [key for each in layouts if isinstance(each.example, dict) for key in each.example]
    if len(set(keys)) < len(keys):
        raise ValueError(f"example and context give the module its keywords, so {keys} must differ")
    return layouts


def trial_rows(layouts: list[Layout], centred: bool) -> Tensor:
    """Returns 16 random flat rows on which to try a module. Call it under `seeded`."""
    return torch.cat([layout.trial(16, centred) for layout in layouts], 1)


def build(factory: Factory, layouts: list[Layout]) -> nn.Module:
    """Returns a new module in evaluation mode, which has been called once if it has lazy layers."""
    module = building.build(_function(factory), _OTHER_FORMS)
    if is_lazy(module):
        rows = trial_rows(layouts, False)
        UserModule(nn.Identity(), layouts, set()).try_rows(rows, module.eval())
    # Some layers may be the user's own, whose mode and buffers must stay as they are.
    module = Replica(module, {name: b.clone() for name, b in module.named_buffers()}, {}).module
    building.settle(module)
    return module.eval()


def require_independent(factory: Factory) -> None:
    building.require_independent_builds(_function(factory), _OTHER_FORMS)


def _function(factory: Factory) -> Any:
    is_name = isinstance(factory, str) and ":" in factory
    return _kinds.find("factory", factory, {}) if is_name else factory


def is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


def trainable(module: nn.Module) -> Weights:
    return {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}


def prior_of(builds: Tensor) -> Gaussian:
    """Returns the Gaussian prior of a weight with these (builds, *shape) initial values."""
    mean, std = initial_law(builds)
    return Gaussian(mean.double().cpu(), std)


def require_repeatable(module: UserModule, rows: Tensor) -> Tensor:
    """Refuses a module that is random in evaluation mode, and returns its (rows, width) outputs."""
    before = torch_states(), other_states()
    output = module.try_rows(rows)
    if (torch_states(), other_states()) != before:
        raise ValueError(
            "the module must not draw random numbers in evaluation mode, where a decision's "
            "probability is computed; draw them only if self.training"
        )
    return output


def require_trainable(module: UserModule, rows: Tensor) -> None:
    """Refuses a module that has no weights to train, is TorchScript, or mixes its rows."""
    if not trainable(module.module):
        raise ValueError("the module has no weights to train")
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.module.modules()):
        raise ValueError("a TorchScript module cannot be trained here; pass it before scripting")
    whole, part = module.try_rows(rows)[-4:], module.try_rows(rows[-4:])
    if (whole - part).norm() > 0.01 * whole.norm():
        raise ValueError(
            "in evaluation mode, the module's output for one row depends on the other rows; set "
            "batch_first=True in recurrent and attention layers, and let BatchNorm track statistics"
        )


def require_finite_at_the_centre(module: UserModule) -> None:
    """Refuses a module whose output is not finite where its real inputs are all 0.

    Standardising turns a real input that has not varied into 0, unless it is a mask's 1.
    """
    examples = [(each.flatten(each.name, each.example), each.is_real) for each in module.layouts]
    parts = [row * (torch.from_numpy(~is_real) | (row == 1)) for row, is_real in examples]
    if not module.try_rows(torch.cat(parts)[None]).isfinite().all():
        raise ValueError(
            "the module's output is not finite where its real inputs are 0, as standardised ones "
            "can be; give an example= in which any mask has a 1, or set standardize=False"
        )


def image_channels(module: UserModule, rows: Tensor) -> list[Tensor]:
    """Finds the columns of each channel that a 2-D or 3-D convolution takes straight from a row."""
    twin = module.copy_of_module()
    channels: list[Tensor] = []
    is_real = torch.cat([torch.from_numpy(layout.is_real) for layout in module.layouts])
    # A value for each column, which tells where it has gone however the module rearranges a row.
    marks = (torch.arange(len(is_real), dtype=torch.float32) + 0.5) / len(is_real)

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs:
            images = inputs[0].transpose(0, 1).flatten(1).cpu()
            columns = (images * len(marks)).long().clamp(0, len(marks) - 1)
            channels.extend(columns[(marks[columns] == images).all(1)])

    layers = [layer for layer in twin.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)]
    for layer in layers:
        layer.register_forward_pre_hook(note)
    if layers:
        module.try_rows(marks.where(is_real, rows[:1]), twin)
    return channels


def last_linear(module: UserModule, rows: Tensor) -> tuple[str | None, tuple[str, ...]]:
    """Finds the last `nn.Linear` that the module calls with one vector for each row.

    Returns:
        The layer's name, or None if there is none; and the names of its weight and any bias if the
        module's output is simply that layer's, or else no names.
    """
    calls = list(_linear_calls(module, rows))
    if not calls:
        return None, ()
    name, is_output = calls[-1]
    layer, weights = module.module.get_submodule(name), trainable(module.module)
    own = tuple(f"{name}.{part}".lstrip(".") for part, _ in layer.named_parameters())
    is_plain = [part for part, _ in layer.named_parameters()] in (["weight"], ["weight", "bias"])
    is_alone = sum(called == name for called, _ in calls) == 1 and weights.keys() >= set(own)
    return name, own if is_output and is_plain and is_alone else ()


def _linear_calls(module: UserModule, rows: Tensor) -> Iterator[tuple[str, bool]]:
    """Lists the calls of an `nn.Linear` that give one vector for each row.

    Each comes as the layer's name, and whether its result is the module's output.
    """
    twin, calls = module.copy_of_module(), []
    names = {layer: name for name, layer in twin.named_modules() if isinstance(layer, nn.Linear)}

    def note(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        fits = inputs and inputs[0].shape[-1] == layer.weight.shape[1]
        if fits and len(output) == len(rows) == output[..., 0].numel():
            own = nn.functional.linear(inputs[0], layer.weight, layer.bias)  # It may be a subclass.
            calls.append((names[layer], own.flatten(1)))

    for layer in names:
        layer.register_forward_hook(note)
    result = module.try_rows(rows, twin)
    return ((name, torch.equal(output, result)) for name, output in calls)
