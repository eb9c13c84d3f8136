"""Finds every small change that can be made to a source file."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mutation import syntax

OPERATORS = ("bound", "index", "barrier", "type", "constant", "operator", "statement")

# Names that an author may mistake for each other.
LOOKALIKES = [
    ("i", "j"),
    ("m", "n", "k"),
    ("row", "column"),
    ("rows", "columns"),
    ("row_end", "column_end"),
    ("x_stride", "y_stride", "n"),
    ("dy_stride", "x_stride", "dx_stride", "dresidual_stride"),
    ("a_stride", "b_stride", "k"),
    ("mn_stride", "k_stride"),
    ("inner_stride", "outer_stride"),
]
VALUE = r"(?<![\w.])[A-Za-z_](?:[\w.]|->)*"
NOT_DECLARED = r"(?<!\w )(?<![\w.])"

# An operator, a pattern, and the templates that may replace what it matches.
RULES = [
    ("bound", r" < ", [" <= ", " + 1 < "]),
    ("bound", r" <= ", [" < "]),
    ("bound", r" > ", [" >= "]),
    ("bound", r" >= ", [" > "]),
    ("bound", r"(for \([\w ]+ = )0;", [r"\g<1>1;"]),
    ("bound", r" \+ \w+ - 1\) /", [") /"]),
    ("bound", r"\bmin\(", ["max("]),
    ("bound", r"\bmax\(", ["min("]),
    ("bound", r"\bsmaller\(", ["larger("]),
    ("bound", r"\blarger\(", ["smaller("]),
    ("bound", r"\bclamp\(([^,()]+), [^,()]+, ([^,()]+)\)", [r"clamp(\1, -2147483648LL, \2)"]),
    ("bound", r"\bclamp\(([^,()]+), ([^,()]+), [^,()]+\)", [r"clamp(\1, \2, 2147483647)"]),
    ("bound", r" (?:&&|\|\|) [^&|()?;,\n]+ [<>]=? [^&|()?;,\n]+(?=[);]| [&|?])", [""]),
    ("index", r"\[([a-z][^\[\]\n]*)\]", [r"[\1 + 1]", "[0]"]),
    ("index", rf" \+ {VALUE}(?=[\]),;]| \+)", [""]),
    ("index", rf"{VALUE} \* (?={VALUE} \+)", [""]),
    ("type", r"\b(?:int64_t|long long|i64)\b", ["int"]),
    ("type", r"\bdouble\b", ["float"]),
    ("type", r"\bunsigned\b(?! long| short| char)", ["int"]),
    ("type", r"\bint\b", ["unsigned"]),
    ("type", r"\b(?:OUT_DTYPE|WEIGHT|BIAS)(?=[,>])", ["DTYPE"]),
    ("type", r"\bDTYPE(?=[,>])", ["OUT_DTYPE"]),
    ("type", r"\b(?:DY|WEIGHT|DWEIGHT|DBIAS)_DTYPE(?=[,>])", ["X_DTYPE"]),
    ("type", r"\bovd_round\(\w+, ", ["("]),
    ("type", r"\bovd_load\(", ["ovd_round(OVD_BF16, ovd_load("]),
    ("constant", rf"{NOT_DECLARED}(?:args\.)?eps\b", ["1e-6f"]),
    ("constant", rf"{NOT_DECLARED}(?:args\.)?offset\b", ["0.0f", "1.0f"]),
    ("operator", r" \+ ", [" - "]),
    ("operator", r" - ", [" + "]),
    ("operator", r" \* ", [" + "]),
    ("operator", r" / ", [" % "]),
    ("operator", r" % ", [" / "]),
    ("operator", r" [+*]= ", [" = "]),
    ("operator", r" && ", [" || "]),
    ("operator", r" \|\| ", [" && "]),
    ("operator", r" == ", [" != "]),
    ("operator", r" != ", [" == "]),
    ("operator", r" << ", [" >> "]),
    ("operator", r" \^ ", [" | "]),
    ("operator", r"!(?=[\w(])", [""]),
]
# The same, for the text of inline assembly.
ASSEMBLY_RULES = [
    ("type", r"\bcvt\.rna?\.", ["cvt.rz."]),
    ("barrier", r"(wait_group[\w.]*) [01];", [r"\1 2;"]),
    ("barrier", r'(wait_group[\w.]* %0;" ::"n"\()', [r"\g<1>1 + "]),
]

INTEGER = re.compile(r"(?<![\w.])\d+(?![\w.])")
# A call, an assignment or a jump. Dropping a returned value would leave the code undefined.
STATEMENT = re.compile(
    r"(?:[;{})]|\belse)\s*\n +(?=((?:continue|break|return);|(?!(?:if|for|while|return)\b)"
    r"(?:asm volatile|\*?\w+)(?:<[^;\n]*?>|\[[^;\n]*?\]|\.\w+|->\w+)*"
    r"(?:\(|\+\+|--| [-+*/^|&]?= )[^;{}]*;))"
)
SYNCHRONISES = re.compile(r"sync(?:threads|warp)?\(|wait|fence|commit|arrive|release\(|drain\(")
NOT_RUN = re.compile(r"^#(?!define).*|\bstatic_assert\([^;]*;", re.MULTILINE)


@dataclass(frozen=True)
class Change:
    """Puts `text` in place of the characters from `start` up to `end`."""

    operator: str
    start: int
    end: int
    text: str

    def apply(self, source: str) -> str:
        return source[: self.start] + self.text + source[self.end :]


def _by_rule(rules: list[tuple[str, str, list[str]]], code: str) -> Iterator[Change]:
    for operator, pattern, templates in rules:
        for found in re.finditer(pattern, code):
            for template in templates:
                text, end = found.expand(template), found.end()
                # A replacement that opens one more parenthesis wraps the whole call.
                if text.count("(") - text.count(")") > found[0].count("(") - found[0].count(")"):
                    end = syntax.closing_parenthesis(code, end - 1) + 1
                    text += code[found.end() : end] + ")"
                yield Change(operator, found.start(), end, text)


def _other_names(code: str) -> Iterator[Change]:
    for names in LOOKALIKES:
        present = [name for name in names if re.search(rf"\b{name}\b", code)]
        for found in re.finditer(rf"(?<!\w )\b(?:{'|'.join(names)})\b(?! = )", code):
            for name in present:
                if name != found[0]:
                    yield Change("index", *found.span(), name)


def _other_integers(code: str) -> Iterator[Change]:
    for found in INTEGER.finditer(code):
        value = int(found[0])
        others = {value + 1, abs(value - 1)} if value < 8 else {value - 1, value // 2, value * 2}
        for other in sorted(others):
            yield Change("constant", *found.span(), str(other))


def _dropped_statements(code: str, source: str) -> Iterator[Change]:
    for found in STATEMENT.finditer(code):
        start, end = found.span(1)
        waits = SYNCHRONISES.search(source[start:end]) and "shfl" not in found[1]
        yield Change("barrier" if waits else "statement", start, end, ";")


def changes(source: str, allowed: Callable[[str], bool]) -> list[Change]:
    """`allowed` is given the lines that a change would touch."""
    code = NOT_RUN.sub(lambda found: syntax.blank(found[0]), syntax.only_code(source))
    found = [
        *_by_rule(RULES, code),
        *_by_rule(ASSEMBLY_RULES, syntax.without_comments(source)),
        *_other_names(code),
        *_other_integers(code),
        *_dropped_statements(code, source),
    ]

    def lines_of(change: Change) -> str:
        return source[source.rfind("\n", 0, change.start) + 1 : source.find("\n", change.end)]

    return [change for change in dict.fromkeys(found) if allowed(lines_of(change))]
