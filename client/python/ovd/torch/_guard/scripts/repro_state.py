"""The part of a reproduction script that repro.py copies only for functions that hold state."""

import sys
from typing import Any

import torch

from ovd.torch._guard.checks.variables import Snapshot, dense, distinct_elements


def package_of(module: str | None) -> str | None:
    top = (module or "__main__").partition(".")[0]
    return None if top == "__main__" else "python" if top in sys.stdlib_module_names else top


class HeldState:
    """Starts each call from the same values of the variables that `names` lists, or of all."""

    def __init__(self, reference: Any, names: Any, compared: list[str], zeroes: bool) -> None:
        self.reference, self.compared, self.zeroes = reference, compared, zeroes
        self.start = Snapshot([reference], package_of)
        self.names = names or [each.name for each in self.start.variables.values()]
        self.start.copy_tensors(self.names)

    def reset(self) -> None:
        self.start.restore(self.names)
        for tensor in self.start.tensors(self.compared).values():
            if tensor.grad_fn:
                tensor.detach_()
            if self.zeroes and tensor.is_floating_point() and not tensor.requires_grad:
                distinct_elements(tensor).zero_()

    def values(self, when: str = "") -> dict[str, torch.Tensor]:
        return {
            f"the held variable {path}{when}": torch.as_tensor(each.value).clone()
            for path, each in Snapshot([self.reference], package_of).variables.items()
            if each.name in self.compared
            if dense(each.value) is not None or isinstance(each.value, int | float)
        }
