"""The memory that a guard's kernel is tried in."""

import signal

import pytest
import torch

from harness import both_backends
from ovd.torch._guard.calls.call_class import describe
from ovd.torch._guard.data.cases import cases
from ovd.torch._guard.data.fenced_memory import Memory
from ovd.torch._guard.data.inputs import make, snapshot
from ovd.torch._guard.records import Options


@pytest.fixture
def memory(device):
    with Memory(torch.device(device), "between") as memory:
        yield memory


def byte_at(tensor, offset):
    """As a kernel reaches memory: by address, with no bounds."""
    address = tensor.data_ptr() + offset
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, 1)
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage, 0, (1,), (1,))


@both_backends
@pytest.mark.parametrize(
    ("offset", "found"),
    [
        (0, None),
        (40, None),
        (99, None),
        (-3, "byte 3 before y changed"),
        (112, "byte 12 after y changed"),
        (5, "byte 5 of y, between its elements, changed"),
        (79, "byte 79 of y, between its elements, changed"),
    ],
)
def test_stray_writes(memory, offset, found):
    y = memory.empty_strided((3, 3), (10, 2), torch.float32, "y", 36)
    assert y.data_ptr() % 512 == 36
    assert y.isnan().all()
    byte_at(y, offset).fill_(1)
    assert memory.stray_write() == found


@both_backends
def test_copying_a_guard_band_is_a_stray_write(memory):
    x = memory.empty_strided((4,), (1,), torch.float32, "x")
    with memory.intercept(0xFF):
        y = torch.empty_like(x)
    byte_at(y, 16).copy_(byte_at(x, 16))
    assert memory.stray_write() == "byte 0 after the kernel's float32[4] from empty_like changed"


@both_backends
@pytest.mark.parametrize(
    ("placement", "offset"), [("end", 64), ("start", -1), ("between", -(2**33))]
)
def test_stray_reads_fault(run_script, device, placement, offset):
    result = run_script(f"""
        import resource, torch
        from ovd.torch._guard.data.fenced_memory import Memory

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        memory = Memory(torch.device({device!r}), {placement!r})
        x = memory.empty_strided((16,), (1,), torch.int32, "x")
        print(x.fill_(1).sum().item(), flush=True)
        stray = torch._C._construct_storage_from_data_pointer(x.data_ptr() + {offset}, x.device, 4)
        print(x.new_empty(0, dtype=torch.uint8).set_(stray, 0, (1,), (1,)).add(1).item())
    """)
    assert result.stdout == "16\n"
    assert result.returncode == -signal.SIGSEGV or "illegal memory access" in result.stderr


@both_backends
def test_factories_give_what_pytorchs_do(memory, device):
    x = torch.randn(2, 3, 4, 5, device=device).half().permute(0, 2, 1, 3)
    factories = [
        lambda: torch.zeros(3, 4, device=device),
        lambda: torch.ones(3, dtype=torch.bool, device=device),
        lambda: torch.full((3,), 7, device=device),
        lambda: torch.full((), 0.5, device=device),
        lambda: torch.zeros_like(x, dtype=torch.float64),
        lambda: torch.ones_like(x, memory_format=torch.channels_last),
        lambda: torch.full_like(x[:, ::2], 3),
        lambda: x.new_full((2,), -1),
        lambda: x.new_zeros(2, 0),
        lambda: x.new_ones(2, device="cpu"),
        lambda: x.clone(),
        lambda: x.contiguous(),
        lambda: x[0, 0, 0].expand(2, 5).clone(),
        lambda: torch.empty_strided((2, 2), (1, 9), device=device).fill_(1),
    ]
    for factory in factories:
        with memory.intercept(0xFF):
            made = factory()
        torch.testing.assert_close(made, factory(), check_stride=True)
    assert memory.peak_bytes > 0
    assert memory.stray_write() is None


@torch.library.custom_op("ovd_tests::unwritten", mutates_args=())
def unwritten(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x)


class Unwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.new_empty(x.numel()).view(x.shape)

    @staticmethod
    def backward(ctx, dy):
        return torch.empty(dy.shape, device=dy.device)


@both_backends
def test_poison_reaches_both_passes_and_custom_ops(memory, device):
    x = torch.ones(4, 4, device=device, requires_grad=True)
    with memory.intercept(0x3C):
        y = Unwritten.apply(x)
        results = y.detach(), *torch.autograd.grad(y, x, torch.ones_like(y)), unwritten(x.detach())
    for result in results:
        assert (result.view(torch.uint8) == 0x3C).all()


@both_backends
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_tensors_can_be_resized(memory, device):
    with memory.intercept(0xFF):
        grown = torch.ones(2, device=device).resize_(1000)
        out = torch.add(grown[:2].repeat(9), 1, out=torch.empty(1, device=device))
        torch.empty(4, device=device).untyped_storage().resize_(0)
    assert grown[:2].tolist() == [1, 1]
    assert out.tolist() == [2] * 18


@both_backends
def test_a_compiled_kernel_stays_compiled(memory, device):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def kernel(x):
        return x + torch.ones_like(x)

    with memory.intercept(0xFF):
        assert kernel(torch.ones(2, device=device)).tolist() == [2, 2]
    assert len(graphs) == 1


@both_backends
def test_a_cached_tensor_outlives_its_memory(device):
    with Memory(torch.device(device), "end") as memory, memory.intercept(0xFF):
        cached = torch.ones(100, device=device)[50:]
    with Memory(torch.device(device), "end") as memory, memory.intercept(0xFF):
        torch.zeros(100, device=device)
    assert cached.sum() == 50


@both_backends
def test_freed_tensors_are_checked_and_reused(memory, device):
    with memory.intercept(0xFF):
        for chunk in range(40):
            scratch = torch.empty(1 << 20, device=device)
            if chunk == 0:
                byte_at(scratch, -1).fill_(0)
    assert memory.peak_bytes < 48 << 20
    assert memory.stray_write().startswith("byte 1 before the kernel's float32[1048576]")


@both_backends
def test_many_small_tensors(memory, device):
    with memory.intercept(0xFF):
        held = [torch.empty(1, device=device) for _ in range(300)]
    assert torch.cat(held).isnan().all()
    assert memory.peak_bytes <= 128 << 20


@both_backends
def test_lack_of_memory(memory):
    with pytest.raises(torch.OutOfMemoryError):
        memory.empty_strided((1 << 42,), (1,), torch.uint8, "x")


@both_backends
def test_offsets_beyond_32_bits(memory):
    live = memory.empty_strided((3, 64), (2**30 + 64, 1), torch.bfloat16, "x").normal_()
    call = describe((live,), {}, Options())
    case = next(cases(call, snapshot(call, (live,), {}), Options()))
    (x,), _ = make(case, memory)
    assert x.stride() == live.stride()
    assert 0.5 < x[2].float().std() < 2
    assert memory.stray_write() is None


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    live = torch.ones(2**19 + 1, 4096, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    call = describe((live,), {}, Options())
    case = next(cases(call, snapshot(call, (live,), {}), Options()))
    with Memory(call.device, "end") as memory:
        (x,), _ = make(case, memory)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 64 << 20
        assert 0.5 <= x.amin() < x.amax() <= 1
        assert not torch.equal(x[0], x[-1])
        assert memory.stray_write() is None
