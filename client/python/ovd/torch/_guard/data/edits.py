"""Changes to one input of a case, which give it values unlike the call's."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Edit:
    # Reproduction scripts copy this function, so it must need nothing but torch.
    function: Callable[..., None]
    leaf: int
    arguments: tuple[float, ...] = ()


def pad_rows(tensor: torch.Tensor, value: int) -> None:
    """Padding goes at the end of each row, since some kernels allow it nowhere else."""
    rows = tensor.squeeze()
    rows[..., 2 * rows.shape[-1] // 3 :] = value


def repeat_indices(tensor: torch.Tensor) -> None:
    """Repeats some side by side and some far apart. Sorted rows stay sorted."""
    rows = tensor.squeeze()
    places = torch.arange(rows.shape[-1], device=rows.device)
    if (rows.diff() < 0).any():
        places %= (len(places) + 1) // 2
    rows.copy_(rows[..., places // 3 * 3])


def rotate_rows(tensor: torch.Tensor, dim: int) -> None:
    tensor.copy_(tensor.roll(tensor.shape[dim] // 2, dim))


def fill_with_counts(tensor: torch.Tensor) -> None:
    """Small whole numbers, which suit a sum, a count and a flag."""
    rows = tensor if tensor.dim() else tensor[None]
    rows.copy_(torch.arange(1, rows.shape[-1] + 1, device=rows.device) % 4)


def fill_most_rows(tensor: torch.Tensor, value: float) -> None:
    """Three rows in four. Attention may take a row of nothing but NaNs for a masked one."""
    rows = tensor if tensor.dim() else tensor[None]
    for first in range(3):
        rows.movedim(max(rows.dim() - 2, 0), 0)[first::4] = value
