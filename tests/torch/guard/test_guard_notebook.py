"""A kernel that changes after its first call, as when a notebook's cell is run again."""

import pytest
import torch

import ovd.torch

CELL = """
def helper(x): return x * GAIN
def kernel(x): return helper(x) + 0 * NOISE
GAIN, NOISE = 2, 0.0
"""


@pytest.fixture
def shared_options():
    return {"first_call": "wait", "allow_slower": True}


@pytest.fixture
def notebook(serving, request):
    """Runs a cell, calls the guard, and gives what served it."""
    names, name, x = {"__name__": "__main__"}, request.node.name[:60], torch.randn(4, 8)
    exec(CELL, names)
    guarded = ovd.torch.guard(names["kernel"], lambda x: x + x, name=name)

    def run(cell):
        exec(cell, names)
        assert torch.equal(guarded(x), x + x)
        (served_by,) = ovd.torch.stats(reset=True)[name]["served_by"]
        return "kernel" if served_by == name else served_by

    return run


def test_changed_code_and_constants_are_tried_anew(notebook):
    assert notebook("") == "kernel"
    assert notebook("def helper(x): return x * GAIN + 1") == "reference"
    assert notebook("def helper(x): return x * GAIN") == "kernel"
    assert notebook("GAIN = 3") == "reference"
    assert notebook("GAIN = 2") == "kernel"


def test_a_value_that_keeps_changing_soon_costs_no_trial(notebook, serving):
    assert {notebook(f"NOISE = {step}.5") for step in range(3)} == {"kernel"}
    before = serving.ovctl.json("status")["counters"]["trials"]
    assert {notebook(f"NOISE = {step}.5") for step in range(3, 8)} == {"kernel"}
    assert serving.ovctl.json("status")["counters"]["trials"] == before
