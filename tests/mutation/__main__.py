"""Mutates the starters and the shipped overrides, and reports the share that trials deny."""

import argparse
import json
import math
import os
import platform
import sys
import threading
from fnmatch import fnmatch
from pathlib import Path

# The jobs keep the cores busy, so numpy's threads would only spin. It reads this when imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from harness import BUILD, built_with_cuda, cuda
from mutation import report, sample
from mutation.campaign import Campaign
from mutation.judge import Effort
from mutation.subjects import SUBJECTS


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="./dev mutation", description=__doc__)
    add = parser.add_argument
    add("--backend", choices=("host", "cuda"), help="default: cuda if there is a GPU")
    add("--arch", help="only compile the CUDA mutants, for this architecture, such as sm_90")
    add("--subjects", default="*", metavar="GLOB", help="mutate only these, such as '*.starter'")
    add("--seed", type=int, default=1, help="default: %(default)s")
    add("--count", type=positive, default=300, help="mutants to draw; default: %(default)s")
    add("--only", type=int, nargs="+", metavar="NUMBER", help="judge only these of the draw")
    add("--cases", type=positive, default=3, help="classes for each; default: %(default)s")
    add("--far-rows", action="store_true", help="look for offsets that wrap; takes 8 GiB")
    add("--jobs", type=positive, default=len(os.sched_getaffinity(0)), help="default: the cores")
    add("--seconds", type=positive, default=math.inf, help="stop then, and report what is done")
    add("--json", type=Path, metavar="FILE", help="keep every verdict here, as the run goes")
    add("--programs", type=Path, default=BUILD / "bin", metavar="DIR", help="has ovd and ovctl")
    return parser


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    has_gpu = built_with_cuda() and cuda.has_gpu()
    backend = args.backend or ("cuda" if args.arch or has_gpu else "host")
    if args.arch and backend == "host":
        parser.error("--arch is for the cuda back end")
    if backend == "cuda" and not (built_with_cuda() and (has_gpu or args.arch)):
        parser.error("the cuda back end needs a build with CUDA, and a GPU or --arch")
    arch = args.arch or (f"sm_{cuda.sm()}" if backend == "cuda" else platform.machine())

    known = [subject for subject in SUBJECTS if subject.backend == backend]
    subjects = [subject for subject in known if fnmatch(subject.name, args.subjects)]
    if not subjects:
        parser.error(f"'{args.subjects}' matches none of {', '.join(each.name for each in known)}")
    mutants = sample.draw(subjects, args.seed, max(args.only) + 1 if args.only else args.count)
    mutants = [mutant for mutant in mutants if not args.only or mutant.number in args.only]
    if not mutants:
        parser.error("the draw has no mutant with such a number")
    lock = threading.Lock()

    def save(so_far: report.Report) -> None:
        settings = {"backend": backend, "arch": arch, "seed": args.seed, "cases": args.cases}
        with lock:
            if args.json:
                args.json.write_text(json.dumps(settings | so_far.as_json(), indent=1))
            if sys.stderr.isatty():
                print(f"{len(so_far.records)} of {so_far.drawn}", end="\r", file=sys.stderr)

    campaign = Campaign(
        backend=backend,
        arch=arch,
        compile_only=bool(args.arch),
        programs=args.programs.resolve(),
        jobs=args.jobs,
        seconds=args.seconds,
        effort=Effort(args.cases, args.far_rows),
        progress=save,
    )
    done = campaign.run(mutants)
    save(done)
    print(done.as_text())
    return 1 if done.problems else 0


if __name__ == "__main__":
    sys.exit(main())
