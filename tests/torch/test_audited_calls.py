"""The calls that the shim sends to the daemon are audited like any others."""

import torch
import torch.nn.functional as F

import ovd.torch
from harness import MAGIC, both_backends
from harness.shim import assert_near, counts, exact_norm


@both_backends
def test_a_default_audit_keeps_a_wrong_answer_from_the_job(use, start_daemon, device):
    use(start_daemon(faulty="live_wrong", first_call="wait", audit="auto"))
    ovd.torch.enable()
    seen = []
    for rows, first in ((4, 0.5), (4, MAGIC), (100, MAGIC)):
        x = torch.randn(rows, 64, device=device)
        x[0, 0] = first
        assert_near(F.rms_norm(x, (64,), None, 1e-6), exact_norm(x))
        seen.append(counts())
    assert seen == [
        {"isolated": 1},
        {"isolated": 1, "wrong_result": 1},
        {"stock": 1, "wrong_result": 1},
    ]
