"""The adapter of torch._native, with overrides for the CPU in PyTorch's own registry."""

import dataclasses

import pytest
import torch

import ovd.torch

registry = pytest.importorskip("torch._native.registry")
pytestmark = pytest.mark.filterwarnings("ignore:Warning only once for all operators")


def right(x, y):
    return (x.double() * x + y.double() * y).sqrt().to(x.dtype)


def wrong(x, y):
    return x.abs() + y.abs()


def right_out(x, y, *, out):
    return out.copy_(right(x, y))


@pytest.fixture
def shared_options():
    return {"first_call": "wait", "allow_slower": True}


@pytest.fixture
def register(serving):
    """Overrides hypot for rows of one width, under a DSL's name."""
    names = []

    def add(dsl, impl, width, op="hypot"):
        def applies(x, y, **_):
            return x.shape[-1:] == (width,)

        names.append(dsl)
        registry.register_op_override(
            dsl, "aten", op, "CPU", applies, impl, allow_multiple_override=True
        )
        registry.reenable_op_overrides(enable_dsl_names=dsl)

    yield add
    registry.deregister_op_overrides(disable_dsl_names=names)


def is_right(width, **options):
    x, y = torch.randn(2, 5, width, **options)
    return torch.allclose(torch.hypot(x, y), right(x, y))


def served():
    stats = ovd.torch.stats(reset=True)
    return {n: op["served_by"] for n, op in stats.items() if "hypot" in n and op["served_by"]}


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_right_override_serves_and_a_wrong_one_is_denied(serving, register, when):
    if when == "after":
        ovd.torch.enable()
    register(when, right, 8)
    register(when, wrong, 16)
    ovd.torch.enable()

    assert all(is_right(width) for width in (8, 16, 32))
    name = f"aten.hypot.{when}"
    assert served() == {name: {name: 1}, f"{name}.2": {"reference": 1}}
    (denial,) = serving.ovctl.json("deny", "list", "--override", f"{name}.2")
    assert denial["reason"] == "wrong_result"

    ovd.torch.disable()
    assert is_right(8)
    assert not is_right(16)
    assert not served()


def test_gradients_and_out_arguments_stay_atens(register):
    register("others", right, 8)
    register("others", right_out, 8, "hypot.out")
    ovd.torch.enable()
    x, y = torch.randn(2, 5, 8, requires_grad=True)
    result = torch.hypot(x, y)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], x / result)
    out = torch.empty(5, 8)
    assert torch.hypot(x.detach(), y.detach(), out=out) is out
    torch.testing.assert_close(out, result)
    assert served() == {name: {name: 1} for name in ("aten.hypot.others", "aten.hypot.out.others")}


def test_a_disabled_override_stays_disabled(register):
    register("early", wrong, 8)
    register("late", wrong, 16)
    register("kept", wrong, 24)
    registry.deregister_op_overrides(disable_dsl_names="early")
    ovd.torch.enable()
    registry.deregister_op_overrides(disable_dsl_names="late")
    assert all(is_right(width) for width in (8, 16))
    assert not served()

    ovd.torch.disable()
    assert [is_right(width) for width in (8, 16, 24)] == [True, True, False]
    ovd.torch.enable()
    registry.reenable_op_overrides(enable_dsl_names="late")
    assert is_right(16)
    assert served() == {"aten.hypot.late": {"reference": 1}}


def test_a_node_that_a_user_has_changed_is_guarded(register):
    register("changed", right, 8)
    ovd.torch.enable()

    def change(op, key, graph):
        return [
            dataclasses.replace(node, impl_fn=wrong, node_id="my_hypot")
            if node.dsl_name == "changed"
            else node
            for node in graph
            if op != "hypot" or node.active  # the registry would revive the others
        ]

    registry.reorder_graphs_from_user_function(change, reregister_overrides=True)
    assert is_right(8)
    assert served() == {"aten.hypot.changed": {"reference": 1}}


def test_each_override_that_pytorch_ships_is_guarded_under_a_name_of_its_own(serving):
    from ovd.torch._adapters import torch_native

    ovd.torch.enable()
    for graph in registry._graphs.values():
        assert len({torch_native._name(node, graph) for node in graph}) == len(graph)
        for node in graph:
            if node.active and not node.unconditional_override:
                assert (node.node_id, id(node.impl_fn)) in torch_native._entries
