"""
Makes a CUDA kernel end by itself, however it is mutated, since the GPU may be shared. Loops and
named barriers trap when their time is up. What cannot be given a limit is not mutated.
"""

import re
from fnmatch import fnmatch
from pathlib import Path

from mutation import syntax

TIME_LIMIT_NS = 3_000_000_000
MAX_BLOCKS = 8192
HEADER = Path(__file__).with_suffix(".cuh")

# For each "subject/file", lines whose mutants could wait for ever in the hardware.
NOT_MUTATED = [
    # The lanes of a warp must agree on the path to a shuffle or a barrier.
    ("*", r"threadIdx\.x / |uniform\(|ALL_LANES =|elect\.sync"),
    ("*/groups.cuh", r"_sync\("),
    ("*/config.cuh", r"_sync\("),
    # A cluster's barrier needs one arrival for each wait.
    ("*", r"barrier\.cluster|cluster_sync\("),
    ("*/cluster_sum.cuh", r"iteration|__syncthreads"),
    # setmaxnreg waits until other warps have given up enough registers.
    ("*hopper/kernel.cu", r"REGISTERS|THREADS|CONSUMERS"),
    ("*hopper/tiles.h", r"define (CONSUMERS|\w*THREADS)"),
    # These are rewritten below.
    ("*", r"bar\.sync|bra again"),
]

LOOP = re.compile(r"(?:^#pragma unroll.*\n\s*)?(\} while|\bwhile|\bfor|\bdo) [({]", re.MULTILINE)
NAMED_BARRIER = re.compile(
    r'asm volatile\("bar\.sync %0, (%1|\d+);" ::"[rn]"\((.*?)\)(?:, "n"\((\w+)\))?\s*: "memory"\)'
)
SPIN_START = ".reg .s64 began, now; .reg .pred test; mov.s64 began, 0; again:"
SPIN_END = (
    "@done bra finished; mov.u64 now, %%globaltimer; setp.eq.s64 test, began, 0; "
    "@test mov.s64 began, now; sub.s64 now, now, began; "
    f"setp.gt.s64 test, now, {TIME_LIMIT_NS}; @test trap; bra again; finished:"
)
UNLIMITED = re.compile(r"\bgoto\b|\bbra\b|\bbar(rier)?\.(cta\.)?(sync|red)\b")


def may_mutate(path: str, lines: str) -> bool:
    return not any(fnmatch(path, files) and re.search(text, lines) for files, text in NOT_MUTATED)


def _limit_loops(source: str) -> str:
    """Declares a LoopLimit around each loop, and calls it on each turn."""
    code, insertions = syntax.only_code(source), []
    for loop in LOOP.finditer(code):
        keyword, start = loop[1], loop.end()
        if keyword == "for":
            end = syntax.closing_parenthesis(code, start - 1)
            if ";" not in code[start:end]:
                continue  # over an array
            # In the condition, the call would keep the loop from being unrolled.
            has_step = not code[start:end].endswith(";")
            insertions.append((end, ", " * has_step + "loop_limit.next_turn()"))
        elif keyword != "do":
            insertions.append((start, "loop_limit.next_turn(), "))
        if keyword != "} while":
            limit = f"LoopLimit<{128 if keyword == 'for' else 8}> loop_limit"
            insertions.append((loop.start(), f"if ({limit}; false) {{}} else\n"))
    for at, text in sorted(insertions, reverse=True):
        source = source[:at] + text + source[at:]
    return source


def _limit_file(name: str, source: str) -> str:
    source = NAMED_BARRIER.sub(lambda at: f"limited_barrier({at[2]}, {at[3] or at[1]})", source)
    if found := UNLIMITED.search(syntax.without_comments(source).replace("@!done bra again;", "")):
        raise ValueError(f"{name} has a '{found[0]}' that cannot be given a time limit")
    source = source.replace('"again:', f'"{SPIN_START}').replace("@!done bra again;", SPIN_END)
    return _limit_loops(source)


def limited(files: dict[str, str], kernel: str) -> dict[str, str]:
    """The files that replace or join an override's. `kernel` names its source."""
    found = {name: _limit_file(name, files[name]) for name in syntax.included_by(files, kernel)}
    has_named_barriers = any("limited_barrier(" in text for text in found.values())
    found[kernel] = (
        f"#define TIME_LIMIT_NS {TIME_LIMIT_NS}\n#define MAX_BLOCKS {MAX_BLOCKS}\n"
        f'#define HAS_NAMED_BARRIERS {has_named_barriers:d}\n#include "{HEADER.name}"\n'
        + found[kernel]
    )
    return found | {HEADER.name: HEADER.read_text()}
