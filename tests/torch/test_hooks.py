"""aten's own ops, with the hooks on."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import ovd.torch
from harness import both_backends
from harness.shim import assert_near, assert_same_gradients, counts, exact_norm, is_hopper, leaves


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


@pytest.mark.gpu(sm=90)
def test_hopper_serves_all_three_products_of_a_step(use, start_daemon):
    use(start_daemon(allow_slower=True))
    ovd.torch.enable()
    sizes, k, n = [162, 0, 2577, 446, 0, 83], 2048, 768
    offs = torch.tensor(sizes, device="cuda").cumsum(0, dtype=torch.int32)

    cases = []
    for dtype, by_columns in itertools.product([torch.bfloat16, torch.float16], [False, True]):
        a, b, dy = leaves("cuda", dtype, (sum(sizes), k), (len(sizes), k, n), (sum(sizes), n))
        cases.append((a, b.mT.contiguous().mT if by_columns else b, dy.detach()))

    def step(a, b, dy):
        out = torch._grouped_mm(a, b, offs)
        return out, *torch.autograd.grad(out, (a, b), dy)

    # Together, so that their compiles overlap.
    assert ovd.torch.warm(lambda: [step(*case) for case in cases])
    for a, b, dy in cases:
        ovd.torch.stats(reset=True)
        out, da, db = step(a, b, dy)
        assert ovd.torch.stats()["grouped_gemm"]["served_by"] == {"grouped_gemm.hopper": 3}
        assert counts("grouped_gemm") == {"leased": 3}
        exact = torch.cat([x @ w for x, w in zip(a.double().split(sizes), b.double(), strict=True)])
        exact_da, exact_db = torch.autograd.grad(exact, (a, b), dy.double())
        assert_near(out, exact)
        assert_near(da, exact_da)
        assert db.stride() == b.stride()
        # One by one, so that an empty group's must be exactly zero.
        for got, wanted in zip(db, exact_db, strict=True):
            assert_near(got, wanted)


@pytest.fixture
def without_hopper(use, start_daemon):
    daemon = use(start_daemon(first_call="wait", allow_slower=True))
    daemon.ovctl.json("deny", "add", "grouped_gemm.hopper")
    ovd.torch.enable()
    return daemon


@pytest.mark.gpu
def test_portable_serves_where_aten_loops(without_hopper):
    a, b, offs, exact = experts("cuda", torch.float16)
    out = torch._grouped_mm(a, b, offs)
    assert_near(out, exact)
    assert_same_gradients(out, exact, (a, b))
    assert ovd.torch.stats()["grouped_gemm"]["served_by"] == {"grouped_gemm.portable": 3}
    assert counts("grouped_gemm")["leased"] == 3


@pytest.mark.gpu
def test_atens_fast_kernel_goes_before_portable_unless_the_policy_insists(without_hopper):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("aten has no fast kernel for this GPU")
    a, b, offs, exact = experts("cuda", torch.bfloat16)
    stock = torch._grouped_mm(a, b, offs)
    # The reason is that of the first override that applies.
    assert counts("grouped_gemm") == {"stock": 1, "operator" if is_hopper() else "unwanted": 1}
    assert without_hopper.connect().counters()["compiles"] == 0

    without_hopper.change(use=["grouped_gemm.portable"])
    served = torch._grouped_mm(a, b, offs)
    assert counts("grouped_gemm") == {"leased": 1}
    assert served.stride() == stock.stride()
    assert_near(served, exact)
