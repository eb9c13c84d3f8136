"""Writes a script that shows a guarded kernel's fault, and that needs no ovd."""

import ast
import inspect
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from ovd.torch._guard.calls.arguments import positional_name, rebuild
from ovd.torch._guard.calls.call_class import Call
from ovd.torch._guard.calls.layout import DIVISOR, Layout
from ovd.torch._guard.checks import aliasing, variables
from ovd.torch._guard.data import indices
from ovd.torch._guard.data.cases import Case
from ovd.torch._guard.data.values import Values, sample
from ovd.torch._guard.records import INCOMING_GRADIENTS, Pair, Verdict, may_change_state
from ovd.torch._guard.scripts import repro_checks, repro_makers, repro_state
from ovd.torch._guard.scripts.definitions import Definitions, Expression

_MOST_BYTES = 40 << 10  # the daemon stores no longer script
_DEFAULT_LIMIT_S = 120.0
_OWN_NAMES = ("make_inputs", "modes", "case", "is_wide", "inputs", "memory", "sys")
_FIXED_PARTS = (repro_makers, aliasing, repro_checks)
_STATE_PARTS = (variables, repro_state)

_CALL = '''def make_inputs{suffix}(is_wide):
    """The same values each time. With `is_wide`, floats have more precision."""
    inputs = {{}}
{inputs}
    if is_wide:
        inputs = {{name: widened(each) for name, each in inputs.items()}}
    for name in {needs_grad}:
        inputs[name].requires_grad_()
    return {arguments}, inputs


@contextlib.contextmanager
def modes{suffix}(is_wide):
    with {modes}:
        yield'''

_ENDING = """case = types.SimpleNamespace(
{settings}
)


{checks}


if __name__ == "__main__":
{setup}
    main(case)
"""


def _fixed_part(module: ModuleType) -> tuple[list[str], str]:
    """A module's imports, but for ovd's, and the rest of its source."""
    source = inspect.getsource(module)
    imports = [
        each for each in ast.parse(source).body if isinstance(each, ast.Import | ast.ImportFrom)
    ]
    rest = "\n".join(source.splitlines()[imports[-1].end_lineno :]).strip()
    return [line for line in map(ast.unparse, imports) if " ovd." not in line], rest


def _rough(number: float) -> float:
    return float(f"{number:.2g}")


def _number(number: float | None) -> str:
    return repr(number) if number is None or math.isfinite(number) else f"float('{number}')"


def _summary(live: Any) -> tuple[str, Any, Any]:
    """How to draw values that are likely to be as valid as these, and that tell little of them."""
    if not live.numel() or live.is_complex():
        return "normal", 0, 1
    if not live.is_floating_point():
        flat = live.flatten().long()
        low, high = int(flat.min()), int(flat.max())
        if flat.numel() > 1 and (flat.diff() >= 0).all():
            return "rising", low, high
        if low >= 0 and flat.numel() == flat.unique().numel():
            return "shuffled", low, high
        # A lone negative value marks indices that are to be ignored. Its neighbours are invalid.
        is_marker = high >= 0 and flat[flat < 0].unique().numel() == 1
        return "marked" if is_marker else "uniform", low, high
    rows = sample(live if live.dim() else live[None]).double().nan_to_num(0, 1e4, -1e4)
    half = rows.shape[-1] // 2
    kind = "twice" if half and torch.equal(rows[..., :half], rows[..., half:]) else "uniform"
    return kind, _rough(float(rows.min().clamp(-1e30))), _rough(float(rows.max().clamp(max=1e30)))


def _held_tensor(tensor: torch.Tensor) -> str:
    """Stands for a weight or a table. Equal copies in the kernel and the reference stay equal."""
    shape = f"{tensor.dtype}, {list(tensor.shape)}, {list(tensor.stride())}"
    made = f"empty({shape}, {tensor.device.type!r})"
    drawn = ", ".join(map(repr, _summary(tensor.detach().cpu())))
    filled = f"fill({made}, {drawn}, seed=0)"
    return f"torch.nn.Parameter({filled})" if tensor.requires_grad else filled


def _drawing(call: Call, values: Values | None, case: Case | None, index: int) -> str:
    rows = ""
    if case and (known := case.distributions.get(index)):
        is_normal = bool(known.deviation) and known.high > 1
        bounds = (known.mean, known.deviation) if is_normal else (known.low, known.high)
        summary = ("normal" if is_normal else "uniform", *map(_rough, bounds))
        if factors := case.row_factors(index):
            rows = f", rows={[_rough(each) for each in factors]}"
    elif values and index in values.copies:
        live = (case.values if case else values).copies[index].tensor()
        if case and not case.is_own_size:
            old = call.token_dims.axes
            counts = dict(zip((*old, math.prod(old)), (*case.axes, case.tokens), strict=True))
            live = indices.fitted(live, case.leaves[index].sizes, counts)
        summary = _summary(live)
    else:
        summary = ("uniform", 0, 0) if call.leaves[index].holds_indices else ("normal", 0, 1)
    return f"{', '.join(map(repr, summary))}, seed={index + 1}{rows}"


def _inputs(call: Call, values: Values | None, case: Case | None) -> list[str]:
    tensors, lines = (case or call).tensors, []
    for index, tensor in tensors.items():
        if tensor.same_as != index:
            continue
        group = [each for each in tensors.values() if each.shares_with == tensor.shares_with]
        shape = f"{tensor.dtype}, {list(tensor.sizes)}, {list(tensor.strides)}"
        device, start = tensor.device.type, min(each.shared_offset for each in group)
        if len({each.same_as for each in group}) == 1:
            skew = f", skew={tensor.address % DIVISOR}" if tensor.address % DIVISOR else ""
            made = f"empty({shape}, {device!r}{skew})"
        else:
            memory = f"memory{tensor.shares_with}"
            if tensor.shares_with == index:
                size = max(each.shared_offset + each.span_bytes for each in group) - start
                skew = str((tensor.address + start) % DIVISOR)
                lines.append(f"{memory} = allocate({size}, torch.device({device!r}), {skew})")
            made = f"view({memory}, {shape}, at={tensor.shared_offset - start})"
        drawing = _drawing(call, values, case, index)
        lines.append(f"inputs[{call.names[index]!r}] = fill({made}, {drawing})")
    for edit in case.edits if case else ():
        given = [f"unexpanded(inputs[{call.names[edit.leaf]!r}])", *map(_number, edit.arguments)]
        lines.append(f"{edit.function.__name__}({', '.join(given)})")
    return lines


def _limits(verdict: Verdict) -> tuple[float, float]:
    """How long a first call may take, and a later one. A timeout's detail names the limit."""
    found = re.findall(r"([\d.]+) ?(m?s)\b", verdict.detail)
    if not found or not verdict.reason.endswith("_timeout"):
        return _DEFAULT_LIMIT_S, _DEFAULT_LIMIT_S
    limit_s = float(found[-1][0]) / (1000 if found[-1][1] == "ms" else 1)
    return limit_s if verdict.reason == "compile_timeout" else max(limit_s, 30), limit_s


def _settings(pair: Pair, call: Call, verdict: Verdict) -> dict[str, object]:
    options, modes = pair.options, call.modes
    names = [
        positional_name(each, options.parameters) if isinstance(each, int) else each
        for each in options.overwrites
    ]
    dtypes = {each.dtype for each in call.tensors.values()} | {modes.autocast or torch.float64}
    first_s, later_s = _limits(verdict)
    return {
        "overwrites": tuple("the incoming" if n == INCOMING_GRADIENTS else n for n in names),
        "device": call.device and call.device.type,
        "dtypes": sorted((each for each in dtypes if each.itemsize > 1), key=str),
        "tolerance": options.tolerance + (0 if modes.matmul_precision == "highest" else 5e-3),
        "first_call_limit_s": first_s,
        "later_call_limit_s": later_s,
        "repeats": 50 if verdict.reason == "nondeterministic" else 2,
        "is_timed": verdict.reason == "slower",
    }


def _header(pair: Pair, call: Call, case: Case | None, verdict: Verdict) -> str:
    paragraphs = [
        f"Shows a fault of the kernel {pair.name}, found with PyTorch {torch.__version__}.",
        f"{verdict.reason}: {verdict.detail}",
        "It runs the kernel and a reference on generated inputs, and exits with a nonzero "
        "status if the kernel is wrong, changes an input, shares memory wrongly, hangs or crashes. "
        "Tensors that the functions hold are generated too.",
    ]
    if verdict.live or (case and case.is_live):
        paragraphs.append("The fault showed on a job's own values, which are not included.")
    if call.device and call.device.type == "cuda" and verdict.reason == "launch_fault":
        paragraphs.append(
            "To see a read past the end of a tensor, run it under compute-sanitizer with "
            "PYTORCH_NO_CUDA_MEMORY_CACHING=1."
        )
    printable = ("".join(c if c.isprintable() else " " for c in each) for each in paragraphs)
    comments = (
        textwrap.fill(each, 100, initial_indent="# ", subsequent_indent="# ") for each in printable
    )
    return "#!/usr/bin/env python3\n# coding: utf-8\n" + "\n#\n".join(comments)


def _call_source(
    pair: Pair,
    call: Call,
    values: Values | None,
    case: Case | None,
    source: Definitions,
    suffix: str,
) -> str:
    """The functions that give a call its arguments and its modes."""
    leaves = [
        Expression(f"inputs[{call.names[leaf.same_as]!r}]") if isinstance(leaf, Layout) else leaf
        for leaf in (case or call).leaves
    ]
    args, kwargs = map(source.text, rebuild(call.args, call.kwargs, leaves))
    inputs = _inputs(call, values, case)
    if pair.options.make_valid:
        inputs += [
            "torch.manual_seed(0)",
            f"{source.text(pair.options.make_valid)}(*{args}, **{kwargs})",
        ]
    modes = call.modes
    contexts = [
        "torch.inference_mode()" if modes.inference else f"torch.set_grad_enabled({modes.grad})"
    ]
    if modes.autocast and call.device:
        contexts.append(f"torch.autocast({call.device.type!r}, {modes.autocast}, not is_wide)")
    return _CALL.format(
        suffix=suffix,
        inputs=textwrap.indent("\n".join(inputs), "    "),
        needs_grad=[
            call.names[i] for i, t in call.tensors.items() if t.requires_grad and t.same_as == i
        ],
        arguments=f"{args}, {kwargs}",
        modes=", ".join(contexts),
    )


def _body(
    pair: Pair,
    call: Call,
    values: Values | None,
    case: Case | None,
    verdict: Verdict,
    earlier: Sequence[Case],
    state: Mapping[str, Any] | None,
    includes: bool,
) -> str:
    modules = (*_FIXED_PARTS, *(_STATE_PARTS if state else ()))
    fixed_imports, (makers, sharing, checks, *more) = zip(*map(_fixed_part, modules), strict=True)
    edits = dict.fromkeys(edit.function for edit in (case.edits if case else ()))
    suffixes = [f"_{number + 1}" for number in range(len(earlier))]
    taken = [name for each in modules for name in vars(each)]
    taken += [each.__name__ for each in edits]
    taken += [name + suffix for name in ("make_inputs", "modes") for suffix in suffixes]
    source = Definitions((*taken, *_OWN_NAMES), _held_tensor, includes)
    settings = {"kernel": source.text(pair.kernel), "reference": source.text(pair.reference)}
    settings["clear_unspecified"] = source.text(pair.options.clear_unspecified)
    settings |= {"make_inputs": "make_inputs", "modes": "modes"}
    settings["earlier_calls"] = f"[{', '.join(f'(make_inputs{s}, modes{s})' for s in suffixes)}]"
    settings["is_non_finite"] = repr(bool(case and case.round == "non-finite"))
    settings["state"] = "None"
    if state:
        lists = f"{state['names']}, {state['compared']}"
        zeroes = bool(case and case.state == "zeroed")
        settings["state"] = f"HeldState({settings['reference']}, {lists}, zeroes={zeroes})"
    settings["incoming"] = _number(case.incoming if case else None)
    settings |= {name: repr(value) for name, value in _settings(pair, call, verdict).items()}

    calls = [_call_source(pair, call, values, case, source, "")]
    for other, suffix in zip(earlier, suffixes, strict=True):
        calls.append(_call_source(pair, other.call, other.values, other, source, suffix))
    modes = call.modes
    setup = [f"torch.set_float32_matmul_precision({modes.matmul_precision!r})"]
    setup += [f"torch.set_default_dtype({modes.default_dtype})"]
    if modes.deterministic:
        setup.append(f"torch.use_deterministic_algorithms(True, warn_only={modes.warn_only})")
    ending = _ENDING.format(
        settings="\n".join(f"    {name}={value}," for name, value in settings.items()),
        checks=f"{sharing}\n\n\n{checks}",
        setup=textwrap.indent("\n".join(setup), "    "),
    )
    definitions = source.source()
    imports = sorted(set().union(*fixed_imports), key=lambda line: (line[0] == "f", line))
    imports += [f"sys.path.append({folder!r})" for folder in source.folders]
    imports += [line for line in source.imports if line not in imports]
    editors = [inspect.getsource(each).strip() for each in edits]
    parts = ["\n".join(imports), makers, *more, *editors, definitions, *calls, ending]
    return "\n\n\n".join(filter(None, parts))


def script(
    pair: Pair,
    call: Call,
    values: Values | None,
    case: Case | None,
    verdict: Verdict,
    earlier: Sequence[Case] = (),
    notes: Mapping[str, Any] | None = None,
) -> str:
    """Never raises. Of the job's values, the script holds only their rough range. It calls the
    kernel on the `earlier` cases first. `notes` are those of the proof."""
    header = _header(pair, call, case, verdict)
    state = notes["held"] if notes and may_change_state(notes) else None
    trouble = "its source is too long"
    # A script that includes the user's code runs anywhere. One that imports it is shorter.
    for includes in (True, False):
        try:
            body = _body(pair, call, values, case, verdict, earlier, state, includes)
            text = f"{header}\n\n{body}"
            compile(text, "script", "exec", dont_inherit=True)
        except Exception as error:
            trouble = f"{type(error).__name__}: {error}"
        else:
            if len(text.encode()) <= _MOST_BYTES:
                return text
    message = f"No script could be written for {pair.name} on {call.text}: {trouble}"
    return f"{header}\n\nraise SystemExit({message!r})\n"
