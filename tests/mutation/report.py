"""The verdicts of a run, and its score."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from mutation.judge import DENIED, HARMFUL, OTHER_BITS, SAME_BITS, UNDECIDED, Verdict
from mutation.sample import Mutant

Record = dict[str, Any]


def _share(denied: int, missed: int) -> str:
    total = denied + missed
    return f"{denied} of {total}" + (f" ({denied / total:.1%})" if total else "")


def _tally(records: list[Record], key: str) -> str:
    counts = Counter(record[key] for record in records)
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def describe(record: Record) -> str:
    title = "#{number} {subject} {file}:{line} ({operator}): {result}".format(**record)
    return " ".join(filter(None, (title, record["reason"], record["detail"])))


@dataclass
class Report:
    drawn: int
    problems: list[str]
    records: list[Record] = field(default_factory=list)

    def add(self, mutant: Mutant, verdict: Verdict, seconds: float) -> None:
        self.records.append(
            {
                "number": mutant.number,
                "subject": mutant.subject.name,
                "file": mutant.file,
                "line": mutant.line,
                "operator": mutant.change.operator,
                "diff": mutant.diff,
                **verdict._asdict(),
                "seconds": round(seconds, 2),
            }
        )

    def having(self, result: str, **fields: str) -> list[Record]:
        wanted = (fields | {"result": result}).items()
        found = [record for record in self.records if wanted <= record.items()]
        return sorted(found, key=lambda record: record["number"])

    def count(self, result: str, **fields: str) -> int:
        return len(self.having(result, **fields))

    def as_json(self) -> dict[str, Any]:
        denied, harmful, other = map(self.count, (DENIED, HARMFUL, OTHER_BITS))
        return {
            "drawn": self.drawn,
            "results": Counter(record["result"] for record in self.records),
            "score": denied / (denied + harmful) if denied + harmful else None,
            "pessimistic_score": denied / total if (total := denied + harmful + other) else None,
            "problems": self.problems,
            "mutants": sorted(self.records, key=lambda record: record["number"]),
        }

    def as_text(self) -> str:
        """The gravest comes last, where a terminal shows it."""
        lines = []
        for result in (SAME_BITS, UNDECIDED, OTHER_BITS, HARMFUL):
            for record in self.having(result):
                lines += [describe(record), *(f"    {line}" for line in record["diff"])]
        lines += [f"an original failed: {problem}" for problem in self.problems]
        for key in ("subject", "operator"):
            lines.append("")
            for name in sorted({record[key] for record in self.records}):
                counts = (self.count(result, **{key: name}) for result in (DENIED, HARMFUL))
                lines.append(f"{name:32} {_share(*counts)}")
        denied, harmful, other = map(self.count, (DENIED, HARMFUL, OTHER_BITS))
        lines += [
            "",
            f"finished     {len(self.records)} of {self.drawn}: {_tally(self.records, 'result')}",
            f"denied as    {_tally(self.having(DENIED), 'reason')}",
            f"score        {_share(denied, harmful)}",
            f"pessimistic  {_share(denied, harmful + other)}",
        ]
        return "\n".join(lines)
