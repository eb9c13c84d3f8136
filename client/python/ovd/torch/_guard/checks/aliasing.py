"""Finds tensors that share memory. Reproduction scripts copy this, so it must not import ovd."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Ranges that overlap prove nothing: the halves of each row of a buffer lie between each
    other. So one tensor's places are marked, and the other's are read."""
    if a.data_ptr() == b.data_ptr():
        return True
    start, end = min(a.data_ptr(), b.data_ptr()), max(byte_range(a)[1], byte_range(b)[1])
    unit = math.gcd(a.element_size(), b.element_size(), a.data_ptr() - b.data_ptr())
    marks = torch.empty((end - start) // unit, dtype=torch.bool, device=a.device)

    def places(tensor: torch.Tensor) -> torch.Tensor:
        width, offset = tensor.element_size() // unit, (tensor.data_ptr() - start) // unit
        steps = [step * width for step in tensor.stride()]
        return marks.as_strided((*tensor.shape, width), (*steps, 1), offset)

    places(b).fill_(False)
    places(a).fill_(True)
    return bool(places(b).any())


def aliases(outputs: Mapping[Any, Any], others: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """The keys of each output and each of `others` that share memory. Only tensors count."""
    ranges = [
        (*byte_range(each), side, key)
        for side, values in enumerate((outputs, others))
        for key, each in values.items()
        if isinstance(each, torch.Tensor) and each.layout == torch.strided and each.numel()
    ]
    reaching: list[tuple[int, int, Any]] = []
    for start, end, side, key in sorted(ranges, key=lambda each: each[0]):
        reaching = [each for each in reaching if each[0] > start]
        for _, other_side, other_key in reaching:
            output, other = (other_key, key) if side else (key, other_key)
            if side != other_side and share_elements(outputs[output], others[other]):
                yield output, other
        reaching.append((end, side, key))


def result_aliases(results: Mapping[Any, Any], inputs: Mapping[Any, Any]) -> set[tuple[Any, Any]]:
    """As aliases(), among the results too. An expanded result shares memory with itself."""

    def is_expanded(tensor: torch.Tensor) -> bool:
        return any(
            n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )

    pairs = aliases(results, {**inputs, **results})
    return {(a, b) for a, b in pairs if a != b or is_expanded(results[a])}
