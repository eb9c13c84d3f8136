"""aten's own ops, with the hooks on."""

import pytest
import torch
import torch.nn.functional as F

import ovd.torch
from harness import both_backends
from harness.shim import assert_near, assert_same_gradients, counts, exact_norm, leaves


@both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(64,), (4, 16)])
def test_rms_norm_and_its_gradients(hooked, device, dtype, shape):
    x, weight = leaves(device, dtype, (3, 5, *shape), shape)
    y = F.rms_norm(x, shape, weight, 1e-5)
    assert counts() == {"leased": 1}
    exact = exact_norm(x, weight, 1e-5, len(shape))
    assert y.dtype == dtype
    assert_near(y, exact)
    assert_same_gradients(y, exact, (x, weight))
    assert counts("rms_norm_backward") == {"leased": 1}


@both_backends
def test_outputs_are_as_atens(hooked, device):
    # Small enough that the default eps shows.
    x = 1e-4 * torch.randn(3, 5, 3, 64, device=device, dtype=torch.bfloat16)[:, :, 1]
    served = torch._fused_rms_norm(x, [64], None, None)
    assert counts() == {"leased": 1}
    ovd.torch.disable()
    for got, stock in zip(served, torch._fused_rms_norm(x, [64], None, None), strict=True):
        assert (got.dtype, got.stride()) == (stock.dtype, stock.stride())
        assert_near(got, stock)
    assert counts() == {}


@both_backends
def test_what_ovd_lacks_goes_to_aten(hooked, device):
    x, weight = leaves(device, torch.float64, (3, 8), (8,))

    def norm(x, weight):
        return F.rms_norm(x, (8,), weight)

    assert torch.autograd.gradcheck(norm, (x, weight), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(norm, (x, weight))
    assert counts().keys() == {"stock", "unsupported"}


@both_backends
def test_errors_stay_atens(hooked, device):
    x = torch.randn(4, 64, device=device)
    calls = [
        lambda: torch._fused_rms_norm(x, [64], torch.ones(63, device=device), None),
        lambda: torch._grouped_mm(x, x.new_ones(2, 64, 8)),
        lambda: torch._grouped_mm(x[:, :3].contiguous(), x.new_ones(1, 3, 8), x.int()[0, :1]),
    ]

    def messages():
        for call in calls:
            with pytest.raises(RuntimeError) as caught:
                call()
            yield str(caught.value)

    with_hooks = list(messages())
    ovd.torch.disable()
    assert with_hooks == list(messages())


@both_backends
@pytest.mark.filterwarnings("ignore:.*(no new shape|Warning only once)")
def test_the_fallback_is_the_plain_kernel(use, device):
    """Later versions of PyTorch put an override of their own in that place."""
    x = torch.randn(4, 64, device=device)
    stock = F.rms_norm(x, (64,))
    with torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("_fused_rms_norm", lambda x, *_: (-x, x), device.upper(), allow_override=True)
        ovd.torch.enable()
        assert torch.equal(F.rms_norm(x, (64,)), stock)
        ovd.torch.disable()
        assert torch.equal(F.rms_norm(x, (64,)), -x)


def test_a_graph_outlives_the_hooks(hooked):
    x, weight = leaves("cpu", torch.float32, (4, 64), (64,))
    y = F.rms_norm(x, (64,), weight, 1e-6)
    ovd.torch.disable()
    assert_same_gradients(y, exact_norm(x, weight), (x, weight))
    assert counts("rms_norm_backward") == {}


def test_transforms_and_the_compiler_still_work(hooked):
    x = torch.randn(3, 4, 64, requires_grad=True)

    def norm(x):
        return F.rms_norm(x, (64,), eps=1e-6)

    assert_near(torch.vmap(norm)(x), exact_norm(x))
    compiled = torch.compile(norm, fullgraph=True, backend="aot_eager")
    assert_same_gradients(compiled(x), exact_norm(x), (x,))


@pytest.mark.gpu
def test_host_tensors_are_left_to_aten_by_a_gpu_daemon(hooked):
    x = torch.randn(4, 64)
    assert_near(F.rms_norm(x, (64,), eps=1e-6), exact_norm(x))
    assert counts() == {"stock": 1, "device": 1}


@pytest.mark.gpu
def test_running_out_of_memory_is_pytorchs_error(hooked):
    x = torch.randn(4096, 4096, device="cuda")
    F.rms_norm(x, (4096,))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-4)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            F.rms_norm(x, (4096,))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def experts(device, dtype):
    a, b = leaves(device, dtype, (96, 64), (3, 64, 40))
    offs = torch.tensor([32, 32, 96], dtype=torch.int32, device=device)
    exact = torch.cat([a[:32].double() @ b[0].double(), a[32:].double() @ b[2].double()])
    return a, b, offs, exact


def test_grouped_mm_with_no_override_is_atens(hooked):
    a, b, offs, exact = experts("cpu", torch.float32)
    assert_near(torch._grouped_mm(a, b, offs), exact)
    assert counts("grouped_gemm") == {"stock": 1, "unsupported": 1}


@pytest.mark.gpu
def test_grouped_mm_is_served_where_aten_loops(hooked):
    a, b, offs, exact = experts("cuda", torch.float16)
    out = torch._grouped_mm(a, b, offs)
    assert_near(out, exact)
    assert_same_gradients(out, exact, (a, b))
    assert counts("grouped_gemm") == {"leased": 3}


@pytest.mark.gpu
def test_grouped_mm_keeps_atens_fast_kernel_unless_the_policy_insists(use, start_daemon):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("aten has no fast kernel for this GPU")
    daemon = use(start_daemon(first_call="wait", allow_slower=True))
    ovd.torch.enable()
    a, b, offs, exact = experts("cuda", torch.bfloat16)
    stock = torch._grouped_mm(a, b, offs)
    assert counts("grouped_gemm") == {"stock": 1, "unwanted": 1}
    assert daemon.connect().counters()["compiles"] == 0

    daemon.change(use=["grouped_gemm.portable"])
    served = torch._grouped_mm(a, b, offs)
    assert counts("grouped_gemm") == {"leased": 1}
    assert served.stride() == stock.stride()
    assert_near(served, exact)
