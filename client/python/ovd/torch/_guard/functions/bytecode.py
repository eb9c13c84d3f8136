"""What a function's code reads, writes and imports, and a hash of what it does."""

import dis
import functools
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

# A variable, and the attributes that are then taken: ("torch", "ops", "aten", "mm").
Path = tuple[str, ...]

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NAMED_LOADS = (*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS, "LOAD_DEREF", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_CHANGING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "move_to_end"}
    | {"pop", "popitem", "popleft", "remove", "setdefault", "update"}
)


@dataclass
class Summary:
    """Of a code object and those inside it. Paths start at a global, a free variable or self."""

    digest: str = ""
    reads: dict[Path, None] = field(default_factory=dict)
    writes: set[Path] = field(default_factory=set)
    # Each import's level, module and names.
    imports: list[tuple[int, str, tuple[str, ...]]] = field(default_factory=list)
    # The globals and attributes that it loads, and its strings, which may be keys or names.
    names: set[str] = field(default_factory=set)
    # The variables and attributes that it indexes with a string, and those that it otherwise uses.
    indexed: set[str] = field(default_factory=set)
    used_whole: set[str] = field(default_factory=set)


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return summary(value).digest
    if isinstance(value, frozenset):
        return repr(sorted(map(_constant, value)))
    return hex(value) if type(value) is int else repr(value)


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    where = instruction.positions or dis.Positions()
    return where.lineno, where.col_offset


def _digest(code: CodeType, instructions: list[dis.Instruction]) -> str:
    """Leaves out what moves with comments and docstrings: lines, and the numbers of constants."""
    order = {each.offset: index for index, each in enumerate(instructions)}
    parts = [code.co_argcount, code.co_kwonlyargcount, code.co_varnames]
    for each in instructions:
        if each.opcode in dis.hasjrel:
            operand: object = next((i for at, i in order.items() if at >= each.argval), None)
        elif each.opcode in dis.hasconst and each.arg is not None:
            operand = _constant(code.co_consts[each.arg])
        else:
            operand = each.argval
        parts.append((each.opname, operand))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """From Python 3.13, one may handle two variables. It is split, and both have its position."""
    for each in dis.get_instructions(code):
        if "_FAST" in each.opname and isinstance(each.argval, tuple):
            names = re.findall("(?:LOAD|STORE)_FAST", each.opname)
            for name, variable in zip(names, each.argval, strict=True):
                yield each._replace(opname=name, argval=variable)
        elif each.opname not in ("NOP", "EXTENDED_ARG"):
            yield each


def _target_start(instructions: list[dis.Instruction], index: int) -> int | None:
    """For an assignment to `a.b[c]`, the index of the load of `a`. Both start at one column."""
    store = instructions[index].positions or dis.Positions()
    if store.col_offset is None:
        return None
    for at in reversed(range(index)):
        each = instructions[at]
        line, column = _start(each)
        if each.opname.startswith("LOAD_") and each.opname not in _ATTRIBUTE_LOADS:
            is_second = at > 0 and instructions[at - 1].offset == each.offset
            # The second of a pair has the position of the first, which may be the assigned value.
            if is_second and line == store.lineno and (column or 0) >= (store.end_col_offset or 0):
                return at
            if not is_second and (line, column) == (store.lineno, store.col_offset):
                return at
    return None


def _variable(code: CodeType, instruction: dis.Instruction) -> str | None:
    name = instruction.argval
    if instruction.opname.startswith("LOAD_FAST"):
        return name if name in ("self", "cls") else None
    if instruction.opname == "LOAD_DEREF":
        return name if name in (*code.co_freevars, "self", "cls") else None
    return name if instruction.opname in _GLOBAL_LOADS else None


def _strings(constant: object) -> set[str]:
    if isinstance(constant, tuple | frozenset):
        return {each for item in constant for each in _strings(item)}
    return {constant} if isinstance(constant, str) else set()


def _takes_one_item(following: list[dis.Instruction]) -> bool:
    """Whether the instructions after a load are those of `["key"]` or `.get("key"`."""
    if len(following) < 2:
        return False
    if following[0].opname in _ATTRIBUTE_LOADS:
        is_lookup, key = following[0].argval == "get", following[1]
    else:
        key, use = following
        is_lookup = use.opname in ("BINARY_SUBSCR", "STORE_SUBSCR", "COPY") or use.argrepr == "[]"
    return is_lookup and key.opname == "LOAD_CONST" and isinstance(key.argval, str)


@functools.lru_cache(maxsize=4096)
def summary(code: CodeType) -> Summary:
    instructions = list(_instructions(code))
    found = Summary(_digest(code, instructions))
    loaded_at: dict[int | None, Path] = {}
    # What local variables stand for, as after `cache = self.cache`, and each path by where it ends.
    aliases: dict[str, Path] = {}
    ending_at: dict[int, Path] = {}
    for index, each in enumerate(instructions):
        if each.opname in _NAMED_LOADS:
            found.names.add(each.argval)
            is_indexed = _takes_one_item(instructions[index + 1 : index + 3])
            (found.indexed if is_indexed else found.used_whole).add(each.argval)
        elif each.opname == "LOAD_CONST":
            found.names |= _strings(each.argval)
        variable = _variable(code, each)
        if variable or (each.opname.startswith("LOAD_FAST") and each.argval in aliases):
            path: Path = (variable,) if variable else aliases[each.argval]
            end = index + 1
            while instructions[end].opname in _ATTRIBUTE_LOADS:
                path, end = (*path, instructions[end].argval), end + 1
            if variable:
                found.reads[path] = None
            ending_at[end] = path
            # One entry of a dict of settings may be a counter.
            key = instructions[end]
            is_entry = (
                key.opname == "LOAD_CONST"
                and isinstance(key.argval, str)
                and instructions[end + 1].opname in ("STORE_SUBSCR", "COPY")
            )
            loaded_at[index] = (*path, f"[{key.argval}]") if is_entry else path
            if len(path) > 1 and path[-1] in _CHANGING_METHODS:
                found.writes.add(path[:-1])
        elif each.opname == "STORE_FAST":
            aliases.pop(each.argval, None)
            aliases |= {each.argval: ending_at[index]} if index in ending_at else {}
        elif each.opname == "STORE_GLOBAL" or (
            each.opname == "STORE_DEREF" and each.argval in code.co_freevars
        ):
            found.writes.add((each.argval,))
        elif each.opname in (*_ITEM_STORES, "STORE_ATTR"):
            if target := loaded_at.get(_target_start(instructions, index)):
                found.writes.add(target if each.opname in _ITEM_STORES else (*target, each.argval))
        elif each.opname == "IMPORT_NAME":
            level, names = (before.argval for before in instructions[index - 2 : index])
            found.imports.append((level, each.argval, names or ()))
    own = set(code.co_cellvars) - {"self", "cls"}
    for inner in (summary(each) for each in code.co_consts if isinstance(each, CodeType)):
        found.reads |= {path: None for path in inner.reads if path[0] not in own}
        found.writes |= {path for path in inner.writes if path[0] not in own}
        found.imports += inner.imports
        found.names |= inner.names
        found.indexed |= inner.indexed
        found.used_whole |= inner.used_whole
    return found
