"""The adapter of DeepGEMM: with the library on a GPU, and with a look-alike on the CPU."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

import ovd.torch
from harness import both_backends

# Small where there is no GPU, since the host's reference is slow.
GROUPS, N, K = 3, 128 if torch.cuda.device_count() else 8, 256


@pytest.fixture
def shared_options():
    return {"first_call": "wait", "allow_slower": True, "audit": "100%", "compile_timeout": "120s"}


@pytest.fixture
def deep_gemm(backend, monkeypatch):
    if backend == "cuda":
        yield pytest.importorskip("deep_gemm")
        return
    monkeypatch.syspath_prepend(Path(__file__).with_name("look_alikes"))
    yield importlib.import_module("deep_gemm")
    del sys.modules["deep_gemm"], sys.modules["deep_gemm._C"]


def bf16(*sizes):
    return torch.randn(sizes).bfloat16()


def fp8(sizes, scale_sizes):
    return torch.randn(sizes).to(torch.float8_e4m3fn), torch.rand(scale_sizes) + 0.5


def layout():
    """The groups are out of order, one is empty, and each is padded."""
    return torch.tensor([2] * 130 + [-1] * 126 + [0] * 5 + [-1] * 123, dtype=torch.int32)


# Each gives a function's arguments, and a function that picks out the specified results.
def m_grouped_bf16_gemm_nn_contiguous():
    d, rows = bf16(384, N), layout()
    return (bf16(384, K), bf16(GROUPS, K, N), d, rows), lambda: d[rows >= 0]


def m_grouped_fp8_gemm_nt_contiguous():
    d, rows = bf16(384, N), layout()
    a, b = fp8((384, K), (384, 2)), fp8((GROUPS, N, K), (GROUPS, 1, 2))
    return (a, b, d, rows), lambda: d[rows >= 0]


def m_grouped_fp8_gemm_nt_masked():
    d, counts = bf16(GROUPS, 128, N), torch.tensor([70, 0, 3], dtype=torch.int32)
    a, b = fp8((GROUPS, 128, K), (GROUPS, 128, 2)), fp8((GROUPS, N, K), (GROUPS, 1, 2))
    return (a, b, d, counts, 32), lambda: torch.cat([d[0, :70], d[2, :3]])


def k_grouped_bf16_gemm_tn_contiguous():
    d, ks = torch.randn(GROUPS, 2 * N, N), [256, 0, 128]
    return (bf16(384, 2 * N), bf16(384, N), d, ks, torch.tensor(ks).int(), d), lambda: d


def k_grouped_fp8_gemm_nt_contiguous():
    d, ks = torch.randn(GROUPS, 2 * N, N), [128, 0, 256]
    a, b = fp8(2 * N * 384, (2 * N, 3)), fp8(N * 384, (N, 3))
    return (a, b, d, ks, torch.tensor(ks).int(), torch.randn_like(d)), lambda: d


def tf32_hc_prenorm_gemm():
    d, squares = torch.empty(2, 13, 24), torch.empty(2, 13)
    arguments = bf16(13, K), torch.randn(24, K), d, squares, 2
    return arguments, lambda: torch.cat([d, squares[..., None] / K], -1).sum(0)


CALLS = (
    m_grouped_bf16_gemm_nn_contiguous,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
    k_grouped_bf16_gemm_tn_contiguous,
    k_grouped_fp8_gemm_nt_contiguous,
    tf32_hc_prenorm_gemm,
)


def result(function, call, device):
    torch.manual_seed(0)
    with torch.device(device):
        arguments, pick = call()
    function(*arguments)
    return pick().float()


@both_backends
def test_each_kernel_is_proven_and_a_ban_gives_the_same_answer(deep_gemm, hooked, device):
    for call in CALLS:
        name, function = f"deep_gemm.{call.__name__}", getattr(deep_gemm, call.__name__)
        expected = result(getattr(deep_gemm._C, call.__name__), call, device)
        torch.testing.assert_close(result(function, call, device), expected)
        assert ovd.torch.stats()[name]["leased"] == 1, hooked.ovctl.json("deny", "list")
        assert not hooked.ovctl.json("deny", "list", "--override", name)

        hooked.ovctl("deny", "add", name)
        error = (result(function, call, device) - expected).abs().max()
        assert error < 2**-7 * expected.abs().max()
        assert ovd.torch.stats()[name]["reasons"] == {"operator": 1}


@pytest.mark.filterwarnings("ignore:ovd serves no")
def test_keywords_are_guarded_and_unknown_options_are_not(deep_gemm, use, monkeypatch):
    name = "deep_gemm.m_grouped_bf16_gemm_nn_contiguous"
    plain = deep_gemm.m_grouped_bf16_gemm_nn_contiguous
    monkeypatch.setitem(globals(), "bound", plain)
    (a, b, d, rows), _ = m_grouped_bf16_gemm_nn_contiguous()
    ovd.torch.enable()
    guarded = globals()["bound"]

    guarded(a, b, d, rows, "nk", True)
    assert name not in ovd.torch.stats() or not ovd.torch.stats()[name]["stock"]
    guarded(a, b, grouped_layout=rows, d=d, compiled_dims="nk")
    assert ovd.torch.stats()[name]["stock"] == 1
    with pytest.raises(TypeError, match="grouped_layout"):
        guarded(a, b, d)

    ovd.torch.disable()
    assert globals()["bound"] is deep_gemm.m_grouped_bf16_gemm_nn_contiguous is plain
    guarded(a, b, d, rows)
    assert ovd.torch.stats()[name]["stock"] == 1
