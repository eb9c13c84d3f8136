"""Which later calls of a job a proof serves."""

import torch

import ovd.torch


def test_a_proof_for_one_split_of_the_tokens_serves_no_other(serving, device):
    def kernel(x, seq_len):
        return x * (2 if seq_len == 50 else 3)

    double = ovd.torch.guard(kernel, lambda x, seq_len: x * 2, name="one_split")
    for batch, seq_len in ((6, 50), (5, 60), (6, 50)):
        x = torch.randn(batch, seq_len, 8, device=device)
        assert torch.equal(double(x, seq_len), x * 2)
    counts = ovd.torch.stats()["one_split"]
    assert (counts["leased"], counts["reasons"]) == (2, {"wrong_result": 1})


def test_tokens_may_name_a_keyword_that_a_call_omits(serving, device):
    def add(x, *, residual=None):
        return x + (1 if residual is None else residual)

    guarded = ovd.torch.guard(add, add, name="omitted", tokens={"x": 0, "residual": 0})
    x = torch.randn(8, 16, device=device)
    assert torch.equal(guarded(x), x + 1)
    assert torch.equal(guarded(x, residual=x), x + x)
    assert ovd.torch.stats()["omitted"]["leased"] == 2
