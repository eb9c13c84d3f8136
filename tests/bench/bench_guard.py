"""
What guards cost: a proven call, a first proof, a Llama with Liger, and a compile that does not end.
Run it with the build's python folder and tests on PYTHONPATH. Arguments name the parts to run.
A part that needs a library is left out if that is not installed.
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time

import guard_jobs
import torch
import transformers
from torch_timing import DEVICE, GPU, TRITON, medians, serving, sync, trainer

import ovd.torch


def has(library, can_run=TRITON):
    found = can_run and importlib.util.find_spec(library)
    if not found:
        print(f"left out: it needs {library} and a GPU")
    return found


def run_job(daemon, job, caches):
    """`caches` is a folder for the compilers, so that no earlier run helps them."""
    known = daemon.ovctl.json("status")["counters"]["trials"]
    environment = {
        "OVD_SOCKET": daemon.socket,
        "TRITON_CACHE_DIR": caches,
        "QUACK_CACHE_DIR": caches,
    }
    subprocess.run(
        [sys.executable, "-u", guard_jobs.__file__, job, DEVICE],
        env=os.environ | environment,
        check=True,
    )
    print(f"  trials: {daemon.ovctl.json('status')['counters']['trials'] - known}")


def calls(_):
    print(f"\n{'host time of a call, in us':32} {'plain':>8} {'guarded':>8} {'added':>8}")
    x = torch.randn((64, 4096) if GPU else (2, 16), device=DEVICE)
    x = x.bfloat16() if GPU else x
    kept = {"a trivial function": (guard_jobs.same, guard_jobs.same)}
    if TRITON:
        kept["a small Triton kernel"] = (guard_jobs.double, guard_jobs.double_reference)

    def measure(title, name, plain, guarded, *arguments):
        assert ovd.torch.warm(lambda: guarded(*arguments))
        ovd.torch.stats(reset=True)
        # Short turns, so that the machine's drift is the same for both, and the GPU keeps up.
        rounds, count = (400, 50) if GPU or "trivial" in title else (3, 3)
        chosen = [None]
        switches = [lambda each=each: chosen.__setitem__(0, each) for each in (plain, guarded)]
        before, after = medians(
            lambda: chosen[0](*arguments), switches, rounds, calls=count, to_the_end=False
        )
        row = f"{title:32} {before * 1e6:8.2f} {after * 1e6:8.2f} {(after - before) * 1e6:8.2f}"
        print(f"{row}  {guard_jobs.counts(name)}")

    with serving(allow_slower=True):
        for title, (kernel, reference) in kept.items():
            measure(title, kernel.__name__, kernel, ovd.torch.guard(kernel, reference), x)
        if TRITON:
            kernel, leaf = guard_jobs.trained_double, x.clone().requires_grad_()
            guarded = ovd.torch.guard(kernel, guard_jobs.double_reference)
            measure("the same, with gradients", kernel.__name__, kernel, guarded, leaf)
        if has("liger_kernel"):
            from liger_kernel.ops.rms_norm import LigerRMSNormFunction as Norm

            ovd.torch.enable()
            pair = super(Norm, Norm).apply, Norm.apply
            measure("Liger's RMSNorm", "liger.rms_norm", *pair, x, x[0].clone(), 1e-6)
            ovd.torch.disable()
        if has("quack", GPU):
            from quack.rmsnorm import rmsnorm_fwd

            ovd.torch.enable()
            pair = rmsnorm_fwd.__wrapped__, rmsnorm_fwd
            measure("quack's rmsnorm_fwd", "quack.rmsnorm_fwd", *pair, x, x[0].clone())
            ovd.torch.disable()
        if has("deep_gemm", GPU):
            import deep_gemm

            name = "m_grouped_bf16_gemm_nt_contiguous"
            ovd.torch.enable()
            pair = getattr(deep_gemm._C, name), getattr(deep_gemm, name)
            a, b, d = (torch.randn(each).to(x) for each in ((256, 256), (2, 128, 256), (256, 128)))
            groups = torch.arange(256, dtype=torch.int32, device=DEVICE) // 128
            measure("DeepGEMM's grouped GEMM", f"deep_gemm.{name}", *pair, a, b, d, groups)
            ovd.torch.disable()


def proof(_):
    print("\nproving a small Triton kernel")
    if has("triton"):
        with serving(allow_slower=True) as daemon, tempfile.TemporaryDirectory() as caches:
            for title in ("the first job", "the restarted job"):
                print(title)
                run_job(daemon, "proof", caches)


def long_compile(options):
    print(f"\nquack's rmsnorm_fwd, with a compile_timeout of {options.compile_timeout}")
    if has("quack", GPU):
        with (
            serving(compile_timeout=options.compile_timeout) as daemon,
            tempfile.TemporaryDirectory() as caches,
        ):
            for title in ("the first job", "a second job"):
                print(title)
                run_job(daemon, "long_compile", caches)
            guard_jobs.print_denials(daemon)


def make_llama(layers, batch):
    """Llama 3 8B, but for the number of layers."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    width, vocabulary, tokens = (4096, 128256, (batch, 4096)) if GPU else (32, 64, (1, 8))
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=32 if GPU else 4,
        num_key_value_heads=8 if GPU else 2,
        vocab_size=vocabulary,
        use_cache=False,
    )
    with torch.device(DEVICE):
        dtype = torch.bfloat16 if GPU else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        return model, torch.randint(vocabulary, tokens)


def llama(options):
    print(f"\na training step of a Llama 8B with {options.layers} layers, and Liger")
    if not has("liger_kernel"):
        return
    settings = {"trial_memory": options.trial_memory} if options.trial_memory else {}
    with serving(**settings, **({} if GPU else {"allow_slower": True})) as daemon:
        step = trainer(*make_llama(options.layers, options.batch), lr=1e-5)
        ovd.torch.enable()
        start = time.perf_counter()
        is_warm = ovd.torch.warm(step, timeout=options.seconds)
        print(f"warm() gave {is_warm} after {time.perf_counter() - start:.1f} s")
        ovd.torch.stats(reset=True)

        turns = {"plain": (ovd.torch.disable, [], []), "guarded": (ovd.torch.enable, [], [])}
        for _ in range(options.rounds):
            for switch, seconds, peaks in turns.values():
                switch()
                if GPU:
                    torch.cuda.reset_peak_memory_stats()
                sync()
                start = time.perf_counter()
                step()
                sync()
                seconds.append(time.perf_counter() - start)
                peaks.append(torch.cuda.max_memory_allocated() if GPU else 0)
        for name, (_, seconds, peaks) in turns.items():
            times = f"median {statistics.median(seconds) * 1e3:.1f} ms"
            times += f", mean {statistics.mean(seconds) * 1e3:.1f} ms"
            times += f", longest {max(seconds) * 1e3:.1f} ms"
            print(f"{name:8} {times}, peak {max(peaks) / 2**20:.0f} MiB")
        # The mean, since only some steps have an audit.
        print(f"guarded runs at {sum(turns['plain'][1]) / sum(turns['guarded'][1]):.4f} of plain")
        for name in ovd.torch.stats():
            if name.startswith("liger."):
                print(f"{name}: {guard_jobs.counts(name)}")
        guard_jobs.print_denials(daemon)
        ovd.torch.disable()


def main():
    parts = {part.__name__: part for part in (calls, proof, long_compile, llama)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--compile-timeout", default="30s", help="for long_compile")
    parser.add_argument("--layers", type=int, default=8, help="for llama; the real one has 32")
    parser.add_argument("--batch", type=int, default=2, help="for llama: sequences of 4096 tokens")
    parser.add_argument("--rounds", type=int, default=20, help="for llama")
    parser.add_argument("--seconds", type=float, default=300, help="that llama's trials may take")
    parser.add_argument("--trial-memory", help="the policy's, for llama")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part named {unknown.pop()}")
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
