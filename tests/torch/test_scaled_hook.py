"""
torch._scaled_grouped_mm and F.scaled_grouped_mm, with the hooks on. aten asserts on the device if a
group does not start on a 16-byte boundary, so the calls that reach its kernel have none.
"""

import functools

import pytest
import torch
import torch.nn.functional as F

import ovd.torch
from harness.shim import capture, counts, served_by
from harness.shim_fp8 import Product

ROW_WISE = F.ScalingType.RowWise
ENDS = [32, 96, 160]


def arguments(p):
    return {"a": p.a, "b": p.b, "scale_a": p.scale_a, "scale_b": p.scale_b, "offs": p.offs}


def private(a, b, scale_a, scale_b, **options):
    return torch._scaled_grouped_mm(a, b, scale_a, scale_b, **options)


def public(a, b, scale_a, scale_b, recipe=ROW_WISE, out_dtype=torch.bfloat16, **options):
    return F.scaled_grouped_mm(
        a, b, scale_a, recipe, scale_b, recipe, output_dtype=out_dtype, **options
    )


def error_of(call):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        call()
    return caught.type, str(caught.value)


@pytest.mark.skipif(not torch.version.cuda, reason="this PyTorch has no kernel to replace")
@pytest.mark.parametrize("op", ["aten::_scaled_grouped_mm", "aten::_scaled_grouped_mm_v2"])
def test_only_the_cuda_kernel_is_replaced_and_it_comes_back(use, op):
    def table():
        return set(torch._C._dispatch_dump_table(op).splitlines())

    stock = table()
    ovd.torch.enable()
    assert [line.split(":")[0] for line in table() - stock] == ["CUDA"]
    ovd.torch.disable()
    assert table() == stock


@pytest.mark.gpu(sm=90)
def test_hopper_serves_every_form_with_outputs_as_atens(use, start_daemon):
    use(start_daemon(allow_slower=True))
    products = [
        Product("cuda", "m", "row", 160, 144, 272, ENDS),
        Product("cuda", "k", "row", 80, 144, 160, ENDS),
        Product("cuda", "n", "row", 80, 160, 272, ENDS),
        Product("cuda", "batched", "row", 80, 144, 272),
    ]
    ways = [private, public, functools.partial(private, use_fast_accum=True)]
    calls = [(product, way) for product in products for way in ways]

    def step():
        return [way(**arguments(product)) for product, way in calls]

    stock = step()
    ovd.torch.enable()
    assert ovd.torch.warm(step)
    ovd.torch.stats(reset=True)
    for (product, _), got, wanted in zip(calls, step(), stock, strict=True):
        assert (got.dtype, got.shape, got.stride()) == (wanted.dtype, wanted.shape, wanted.stride())
        product.check(wanted)
        product.check(got)
    assert served_by("grouped_gemm") == {"grouped_gemm.hopper": len(calls)}

    graph, outs = capture(step)
    assert counts("grouped_gemm") == {"leased": len(calls)}
    for product in products:
        product.refill()
    graph.replay()
    for (product, _), out in zip(calls, outs, strict=True):
        product.check(out)


@pytest.mark.gpu(sm=90)
@pytest.mark.filterwarnings("ignore:.*no new shape")
@pytest.mark.parametrize("way", [private, public])
def test_aten_serves_with_no_daemon_and_goes_before_portable(use, start_daemon, way):
    product = Product("cuda", "m", "row", 160, 144, 272, ENDS)
    stock = way(**arguments(product))
    ovd.torch.enable()
    assert torch.equal(way(**arguments(product)), stock)
    assert counts("grouped_gemm") == {"stock": 1, "no_daemon": 1}

    daemon = use(start_daemon(first_call="wait", allow_slower=True))
    daemon.ovctl.json("deny", "add", "grouped_gemm.hopper")
    assert torch.equal(way(**arguments(product)), stock)
    assert counts("grouped_gemm") == {"stock": 1, "operator": 1}


@pytest.mark.gpu
def test_errors_stay_atens(hooked):
    """ovd's op takes many of these calls."""

    def other(scaling="row", m=160, n=144, ends=ENDS):
        return arguments(Product("cuda", "m", scaling, m, n, 272, ends))

    p = Product("cuda", "m", "row", 160, 144, 272, ENDS)
    changes = [
        {"bias": p.scale_b.bfloat16()},
        {"out_dtype": torch.float32},
        {"a": p.a.mT.contiguous().mT},
        {"b": p.b.contiguous()},
        {"a": p.a[:, :264], "b": p.b[:, :264]},
        {"a": p.a.view(torch.float8_e5m2)},
        {"a": p.a.bfloat16(), "b": p.b.bfloat16()},
        {"scale_a": p.scale_a[:1].expand(160)},
        {"scale_a": p.scale_a[:80]},
        {"scale_b": p.scale_b.mT.contiguous().mT},
        {"scale_b": p.scale_b.double()},
        {"offs": None},
        {"offs": p.offs.long()},
        {"offs": p.offs[:2]},
        other(scaling="block"),
        other(n=136),
        other(m=16 * 1024, n=16, ends=list(range(16, 16 * 1025, 16))),
    ]
    cases = [
        *((way, change) for way in (private, public) for change in changes),
        (private, {"scale_result": p.scale_a[:1]}),
        (public, {"recipe": F.ScalingType.TensorWise}),
    ]
    calls = [functools.partial(way, **arguments(p) | change) for way, change in cases]

    with_hooks = list(map(error_of, calls))
    assert counts("grouped_gemm")["stock"] == len(calls)
    ovd.torch.disable()
    assert with_hooks == list(map(error_of, calls))
