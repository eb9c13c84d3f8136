"""A report, and how it looks as text and in a notebook."""

import html
from dataclasses import dataclass, field
from typing import NamedTuple

# The text stays short whatever the job. A notebook's table has it all.
_MAX_ROWS, _MAX_DENIALS, _MAX_ADVICE = 12, 4, 4


class Row(NamedTuple):
    op: str
    calls: int
    outcome: str
    detail: str


def _printable(text: str) -> str:
    """Names and evidence come from users' code, and must not reach a terminal as commands."""
    return "".join(each if each.isprintable() else " " for each in text)


def _at_most(limit: int, lines: list[str], rest: str) -> list[str]:
    if len(lines) <= limit:
        return lines
    return [*lines[: limit - 1], rest.format(len(lines) - limit + 1)]


@dataclass(repr=False)
class Report:
    """
    Each of `rows` has an op or guard, its number of calls, their outcome and a detail. The outcome
    is "served", "not served" or "bypassed". `warnings`, `denials` and `advice` are sentences.
    """

    rows: list[Row] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    denials: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    @property
    def calls(self) -> int:
        return sum(row.calls for row in self.rows)

    @property
    def served(self) -> int:
        return sum(row.calls for row in self.rows if row.outcome == "served")

    def _headlines(self) -> list[str]:
        total = [f"served {self.served:,} of {self.calls:,} calls"] if self.served else []
        return [*(f"WARNING: {each}" for each in self.warnings), *total]

    def _table(self) -> list[str]:
        shown = self.rows[:_MAX_ROWS]
        op_width = max((len(row.op) for row in shown), default=0)
        calls_width = max((len(f"{row.calls:,}") for row in shown), default=0)
        return [
            f"  {op:<{op_width}}  {calls:>{calls_width},}  {outcome:<10}  {detail}"
            for op, calls, outcome, detail in self.rows
        ]

    def __repr__(self) -> str:
        denials = [f"denied: {each}" for each in self.denials]
        advice = [f"to do: {each}" for each in self.advice]
        lines = [
            *self._headlines(),
            *_at_most(_MAX_ROWS, self._table(), "  and {} more rows, in ovd.torch.report().rows"),
            *_at_most(_MAX_DENIALS, denials, "denied: {} more"),
            *advice[:_MAX_ADVICE],
        ]
        return "\n".join(f"ovd: {_printable(line)}" for line in lines)

    def _repr_html_(self) -> str:
        def tagged(tag: str, text: str, style: str = "") -> str:
            style = style and f' style="{style}"'
            return f"<{tag}{style}>{html.escape(_printable(text))}</{tag}>"

        def table_row(tag: str, *cells: str) -> str:
            sides = (f"text-align: {side}" for side in ("left", "right", "left", "left"))
            return f"<tr>{''.join(map(tagged, [tag] * len(cells), cells, sides))}</tr>"

        parts = [tagged("p", f"ovd: {each}", "font-weight: bold") for each in self._headlines()]
        if self.rows:
            rows = (table_row("td", op, f"{calls:,}", *rest) for op, calls, *rest in self.rows)
            parts += ["<table>", table_row("th", *Row._fields), *rows, "</table>"]
        parts += (tagged("p", f"Denied: {each}") for each in self.denials)
        parts += (tagged("p", f"To do: {each}") for each in self.advice)
        return "\n".join(parts)
