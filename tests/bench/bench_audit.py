"""
The share of a Llama's time that audits in the job take, with ovd's norms and with a guarded SwiGLU.
Run it with the build's python folder and tests on PYTHONPATH. An argument gives the seconds a row.
"""

import sys
import time

import torch
import torch.nn.functional as F
from bench_torch import make_llama
from torch_timing import GPU, serving, sync, trainer

import ovd.torch
from ovd.torch._guard.audits import audit_schedule


def plain_swiglu(gate, up):
    return gate * gate.sigmoid() * up


@ovd.torch.guard(reference=plain_swiglu)
def swiglu(gate, up):
    return F.silu(gate) * up


def repeat(work, seconds):
    """Gives the mean time of the work, the audits, their share of the time, and the peak in MiB."""
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    audits, spent = audit_schedule.totals()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        work()
        sync()
        calls += 1
    ovd.torch.stats()
    later_audits, later_spent = audit_schedule.totals()
    peak = torch.cuda.max_memory_allocated() >> 20 if GPU else 0
    return elapsed / calls, later_audits - audits, (later_spent - spent) / elapsed, peak


def main():
    seconds = float(sys.argv[1]) if sys.argv[1:] else 5
    model, ids = make_llama()
    for layer in model.model.layers:
        layer.mlp.forward = lambda x, m=layer.mlp: m.down_proj(swiglu(m.gate_proj(x), m.up_proj(x)))

    def generate():
        model.generate(ids[:1, :32], min_new_tokens=16, max_new_tokens=16, do_sample=False)

    with serving(first_call="wait", allow_slower=True) as daemon:
        ovd.torch.patch(model)
        print(f"{'':32} {'ms':>9} {'audits':>7} {'share':>8} {'peak MiB':>9}")
        for name, work in (("training", trainer(model, ids)), ("generating", generate)):
            daemon.change(audit="0%")
            ovd.torch.warm(work)
            for audit, label in (("0%", "off"), ("auto", "early calls"), ("auto", "steady")):
                daemon.change(audit=audit)
                mean, audits, share, peak = repeat(work, seconds)
                print(
                    f"{name + ', ' + label:32} {mean * 1e3:9.2f} {audits:7} {share:8.3%} {peak:9}"
                )
        for listing in ("deny", "fault"):
            print(daemon.ovctl(listing, "list").stdout, end="")


if __name__ == "__main__":
    main()
