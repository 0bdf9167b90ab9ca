"""The paper's update, in a square-root form, for all members of many runs at once.

A `state` is (runs, outputs, width, width + members). For each output it holds the block [S | θ]:
a root of the covariance Σ = S Sᵀ, which unlike Σ itself cannot lose positive definiteness, beside
a column for each member.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ensemble_torch._arrays import Either, product, squared_length, subtract_outer

_FEW = 8  # Up to this many rows, rank-one updates are quicker than a factorisation.
_TALLEST = 256  # CUDA factorises a batch of taller matrices one at a time.


def update(
    state: Tensor, a: Tensor, output: Tensor, target: Tensor, noise: Tensor, std: Tensor | float
) -> None:
    """Updates `state` in place with new rows.

    Args:
        a: (runs, rows, width) features.
        output: (runs, rows): the output that each row is for.
        target: (runs, rows).
        noise: (runs, rows, members) perturbations, in units of σ.
        std: σ, as a number or as (runs, 1, rows).
    """
    if a.shape[1] > _FEW:
        return factorising_update(state, a, output, target, noise, std)
    if a.shape[1] == 1:
        return _update_one_row(state, a, output, target, noise, std)
    for row in (slice(n, n + 1) for n in range(a.shape[1])):
        own = std.expand(-1, -1, a.shape[1])[..., row] if isinstance(std, Tensor) else std
        _update_one_row(state, a[:, row], output[:, row], target[:, row], noise[:, row], own)


def potter_update(block: Either, a: Either, target: Either, std: Either | float) -> None:
    """Updates a (runs, width, width + members) block [S | θ] in place with one row.

    This is the paper's update in Potter's square-root form. With Σ = S Sᵀ, φ = Sᵀa, v = φᵀφ + σ²
    and the gain k = Sφ / v, it is θ' = θ − k (aᵀθ − r − w) and S' = S − k φᵀ / (1 + σ/√v): one
    rank-one change.

    a is (runs, 1, width), and the perturbed target r + w is (runs, 1, members). The arrays of one
    run may lack the first axis.
    """
    width = a.shape[-1]
    change = product(a, block)
    phi, error = change[..., :width], change[..., width:]
    variance = squared_length(phi) + std * std
    gain = product(block[..., :width], phi.mT) / variance
    error -= target
    phi /= 1 + std / variance**0.5
    subtract_outer(block, gain, change)


def factorising_update(
    state: Tensor, a: Tensor, output: Tensor, target: Tensor, noise: Tensor, std: Tensor | float
) -> None:
    """Does `update` for many rows at once, by one QR factorisation for each output.

    θ' = θ − S z, where z is a ridge regression of the errors on Sᵀa.
    """
    width, table = a.shape[2], whitened(a, target, std)
    table = torch.cat([table[..., :width], table[..., width:] + noise], 2)
    ridge = torch.eye(*state.shape[2:], dtype=a.dtype, device=a.device)
    ridge, parts = ridge.expand(len(a), -1, -1), (width, noise.shape[2])
    for index, own in by_output(table, output, state.shape[1]):
        block, (inputs, targets) = state[:, index], own.split_with_sizes(parts, 2)
        system = inputs.bmm(block)
        system[..., width:].sub_(targets)
        triangle = triangular(torch.cat([system, ridge], 1), width)
        factor, errors = triangle.split_with_sizes(parts, 2)
        root, members = block.split_with_sizes(parts, 2)
        narrower = torch.linalg.solve_triangular(factor, root, upper=True, left=False)
        members -= narrower.bmm(errors)
        root.copy_(narrower)  # Last, so that an interruption leaves too much doubt, not too little.


def _update_one_row(
    state: Tensor, a: Tensor, output: Tensor, target: Tensor, noise: Tensor, std: Tensor | float
) -> None:
    if len(a) == 1 and a.is_cpu:  # On sums this small, NumPy's calls cost far less than torch's.
        block, level = state.numpy()[0, int(output)], float(std)
        return potter_update(block, a.numpy()[0], target.item() + level * noise.numpy()[0], level)
    perturbed = (std * noise).add_(target.unsqueeze(2))
    if state.shape[1] == 1:
        return potter_update(state[:, 0], a, perturbed, std)
    place = torch.arange(len(state), device=state.device), output[:, 0]
    blocks = state[place]
    potter_update(blocks, a, perturbed, std)
    state[place] = blocks


def triangular(matrix: Tensor, width: int) -> Tensor:
    """Returns the first `width` rows of R in the QR factorisation of a batch of matrices.

    Q is never formed. On a GPU, a tall matrix is cut into pieces, whose R's are factorised again.
    """
    while not matrix.is_cpu and matrix.shape[-2] > _TALLEST >= 2 * width:
        padded = torch.constant_pad_nd(matrix, (0, 0, 0, -matrix.shape[-2] % _TALLEST))
        matrix = triangular(padded.unflatten(-2, (-1, _TALLEST)), width).flatten(-3, -2)
    return torch.linalg.qr(matrix, mode="r").R[..., :width, :]


def by_output(table: Tensor, arm: Tensor, outputs: int) -> Iterator[tuple[int, Tensor]]:
    """Yields each output's index and its own rows of a (runs, rows, columns) table.

    The rows are padded with rows of zeros, and an output that has none may be skipped. On a GPU,
    a few outputs each get a masked copy of all the rows, which needs no wait.
    """
    if outputs == 1:
        yield 0, table
        return
    if not arm.is_cpu and (outputs <= _FEW or arm.is_meta):  # Counting rows waits for a GPU.
        yield from ((n, table * (arm == n).unsqueeze(2)) for n in range(outputs))
        return
    run, order = torch.arange(len(arm), device=arm.device)[:, None], arm.argsort(dim=1, stable=True)
    counts = arm.new_zeros(len(arm), outputs).scatter_add_(1, arm, torch.ones_like(arm))
    if len(arm) == 1:  # One run needs no padding.
        parts = enumerate(table[:, order[0]].split(counts[0].tolist(), 1))
        yield from ((output, own) for output, own in parts if own.shape[1])
        return
    starts = counts.cumsum(1) - counts
    for output, most in enumerate(counts.amax(0).tolist()):
        if most:
            place = torch.arange(most, device=arm.device)
            row = order.gather(1, (starts[:, output, None] + place).clamp_(max=arm.shape[1] - 1))
            yield output, table[run, row].mul_((place < counts[:, output, None]).unsqueeze(2))


def whitened(a: Tensor, target: Tensor, std: Tensor | float) -> Tensor:
    """Returns [a | r] / σ, the features and targets over the noise, as (runs, rows, width + 1)."""
    return torch.cat([a, target.unsqueeze(2)], 2) / (std.mT if isinstance(std, Tensor) else std)
