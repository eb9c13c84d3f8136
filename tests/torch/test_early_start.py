"""
A kernel that may start early and never waits, as some of NCCL's do, must still see the results of
the leased call before it. So no plan's last launch may trigger its dependents.
"""

import ctypes
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p
from typing import NamedTuple

import pytest
import torch

import ovd.torch
from harness import built_with_cuda, cuda
from harness.retarget import retargeted

TRIES = 100
SLEEP_CYCLES = 2_000_000  # about 1 ms, in which the host queues a call and the reader
READER_BLOCKS, THREADS = 16, 128
SAMPLES = READER_BLOCKS * THREADS
PROGRAMMATIC_STREAM_SERIALIZATION = 6

PTX = b"""
.version 7.8
.target sm_90
.address_size 64

// Each thread copies one word. They lie `stride` bytes apart in `from`, and side by side in `to`.
.visible .entry sample(.param .u64 from, .param .u64 stride, .param .u64 to)
{
    .reg .u32 block, threads, thread, word;
    .reg .u64 index, source, step, target;

    mov.u32 block, %ctaid.x;
    mov.u32 threads, %ntid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 thread, block, threads, thread;
    cvt.u64.u32 index, thread;
    ld.param.u64 source, [from];
    ld.param.u64 step, [stride];
    ld.param.u64 target, [to];
    mad.lo.u64 source, index, step, source;
    mad.lo.u64 target, index, 4, target;
    ld.volatile.u32 word, [source];
    st.u32 [target], word;
    ret;
}

// Triggers its dependents, and writes a zero 200 us later.
.visible .entry trigger_then_write(.param .u64 to)
{
    .reg .pred early;
    .reg .u64 now, end, target;

    griddepcontrol.launch_dependents;
    mov.u64 end, %globaltimer;
    add.u64 end, end, 200000;
again:
    mov.u64 now, %globaltimer;
    setp.lt.u64 early, now, end;
    @early bra again;
    ld.param.u64 target, [to];
    st.u32 [target], 0;
    ret;
}
"""


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@pytest.fixture
def launch():
    """Launches a kernel of PTX on the test's stream, with 64-bit arguments."""
    stream, module = torch.cuda.Stream(), c_void_p()
    cuda.first_device()
    cuda.call("cuModuleLoadData", byref(module), PTX)

    def launch(name, blocks, threads, *arguments, early_start=False):
        kernel = c_void_p()
        cuda.call("cuModuleGetFunction", byref(kernel), module, name.encode())
        attribute = ctypes.pointer(LaunchAttribute(PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
        config = LaunchConfig(
            (blocks, 1, 1), (threads, 1, 1), 0, stream.cuda_stream, attribute, int(early_start)
        )
        values = [c_uint64(argument) for argument in arguments]
        addresses = (c_void_p * len(values))(*map(ctypes.addressof, values))
        cuda.call("cuLaunchKernelEx", byref(config), kernel, addresses, None)

    with torch.cuda.stream(stream):
        yield launch
    stream.synchronize()
    cuda.call("cuModuleUnload", module)


def count_stale_reads(launch, call):
    """In how many of TRIES the reader, right behind `call`, misses some of its result."""
    seen = torch.empty(SAMPLES, device="cuda", dtype=torch.int32)
    awake = torch.cuda.Event()
    stale = []

    def try_once():
        torch.cuda._sleep(SLEEP_CYCLES)
        awake.record()
        result = call()
        words = result.view(-1).view(torch.int32)
        stride = len(words) // SAMPLES
        arguments = (words.data_ptr(), 4 * stride, seen.data_ptr())
        launch("sample", READER_BLOCKS, THREADS, *arguments, early_start=True)
        # Otherwise the host was too slow, and the two may not have run back to back.
        in_time = not awake.query()
        torch.cuda.synchronize()
        if in_time:
            stale.append(not (seen == words.as_strided((SAMPLES,), (stride,))).all().item())
        # The allocator gives this memory to a later call, which must not find its result there.
        result.fill_(torch.nan)
        return len(stale) == TRIES

    for _ in range(10 * TRIES):
        if try_once():
            return sum(stale)
    pytest.fail(f"only {len(stale)} tries were queued in time")


def randn(device, *sizes):
    return torch.randn(sizes, device=device, dtype=torch.bfloat16)


# Each of these gives a function that makes the call, and returns an output of its last launch.


def rms_norm(device, m, n):
    x, weight = randn(device, m, n), randn(device, n)
    return lambda: ovd.torch.rms_norm(x, weight)


def rms_norm_backward(device, m, n, dweight):
    dy, x, weight = randn(device, m, n), randn(device, m, n), randn(device, n)
    rstd = x.float().square().mean(-1, keepdim=True).rsqrt()
    dtype = None if dweight == "none" else torch.bfloat16
    arguments = (dy, x, rstd, weight, None, 0.0, True, dtype, None)
    return lambda: torch.ops.ovd.rms_norm_backward(*arguments)[0 if dtype is None else 1]


def prenorm_gemm(device, m, n, k):
    a, b = randn(device, m, k), randn(device, n, k).float()
    return lambda: ovd.torch.prenorm_gemm(a, b)[0]


def grouped_gemm(device, groups, m, n, k):
    a, b = randn(device, m, k), randn(device, groups, k, n)
    offs = torch.arange(1, groups + 1, device=device, dtype=torch.int32) * (m // groups)
    return lambda: ovd.torch.grouped_gemm(a, b, offs)


OVERRIDES = {
    rms_norm: "rms_norm.cuda",
    rms_norm_backward: "rms_norm_backward.cuda",
    prenorm_gemm: "prenorm_gemm.cuda",
    grouped_gemm: "grouped_gemm.hopper",
}


class Plan(NamedTuple):
    op: object
    keys: dict
    helpers: set  # the kernels that it launches besides the op's own


PLANS = {
    "norm": Plan(rms_norm, {"m": 256, "n": 4096}, set()),
    "norm_in_clusters": Plan(rms_norm, {"m": 8, "n": 65536}, set()),
    "norm_in_two_passes": Plan(rms_norm, {"m": 2, "n": 1 << 20}, {"row_totals"}),
    "dx": Plan(rms_norm_backward, {"m": 512, "n": 4096, "dweight": "none"}, set()),
    "dweight": Plan(
        rms_norm_backward, {"m": 512, "n": 4096, "dweight": "bf16"}, {"reduce_partials"}
    ),
    "dx_in_two_passes": Plan(
        rms_norm_backward, {"m": 2, "n": 1 << 19, "dweight": "none"}, {"row_totals"}
    ),
    "dweight_in_two_passes": Plan(
        rms_norm_backward,
        {"m": 2, "n": 1 << 19, "dweight": "bf16"},
        {"row_totals", "reduce_partials"},
    ),
    "prenorm_in_whole_tiles": Plan(prenorm_gemm, {"m": 13824, "n": 24, "k": 1024}, set()),
    "prenorm_in_parts": Plan(prenorm_gemm, {"m": 137, "n": 24, "k": 7168}, {"reduce_partials"}),
    "gemm": Plan(grouped_gemm, {"groups": 4, "m": 512, "n": 256, "k": 2048}, set()),
    "gemm_with_a_counter": Plan(
        grouped_gemm, {"groups": 2, "m": 2560, "n": 2048, "k": 4096}, {"clear_counter"}
    ),
}
each_plan = pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)

DECLINE_WITH_THE_LAUNCHES = """
    for (uint32_t i = 0; i < plan->launch_count; i++)
        strcat(strcat(plan->declined, " "), plan->launches[i].kernel);
}
"""


@pytest.mark.skipif(not built_with_cuda(), reason="built without CUDA")
@each_plan
def test_the_shapes_give_each_form_of_plan_on_an_h100(ovctl, tmp_path, plan):
    folder = retargeted(OVERRIDES[plan.op], tmp_path, "cuda", "90, 132, 227 << 10")
    planner = folder / "elsewhere.c"
    planner.write_text(planner.read_text().removesuffix("}\n") + DECLINE_WITH_THE_LAUNCHES)
    keys = [f"{key}={value}" for key, value in plan.keys.items()]
    (shape,) = ovctl.json("override", "check", folder, "--arch", "sm_90", *keys, status=1)["shapes"]
    assert set(shape["detail"].split()) == {plan.op.__name__, *plan.helpers}


@pytest.mark.gpu(sm=90)
def test_the_reader_overtakes_a_kernel_that_triggers_early(launch):
    word = torch.full((1,), torch.nan, device="cuda")

    def call():
        launch("trigger_then_write", 1, 1, word.data_ptr())
        return word

    assert count_stale_reads(launch, call) > TRIES // 2


@pytest.mark.gpu(sm=90)
@each_plan
def test_the_reader_misses_no_more_than_after_aten(serving, launch, plan):
    call = plan.op("cuda", **plan.keys)
    result = call()  # waits for the lease
    ovd.torch.stats(reset=True)

    # An elementwise kernel, since those of the libraries that aten calls may trigger early too.
    assert count_stale_reads(launch, call) <= count_stale_reads(launch, result.neg)
    stats = ovd.torch.stats()[plan.op.__name__]
    assert stats["served_by"] == {OVERRIDES[plan.op]: stats["leased"]}
    assert stats["leased"] >= TRIES
