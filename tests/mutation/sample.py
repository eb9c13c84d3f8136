"""Draws mutants, evenly over the subjects and the operators."""

import difflib
import functools
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from mutation import operators, syntax, time_limit
from mutation.subjects import Subject

# The share that is drawn from files which only the planner uses.
PLANNER_SHARE = 0.15


@dataclass(frozen=True)
class Mutant:
    number: int
    subject: Subject
    file: str
    change: operators.Change

    @property
    def text(self) -> str:
        return self.change.apply(self.subject.files[self.file])

    @property
    def line(self) -> int:
        return self.subject.files[self.file].count("\n", 0, self.change.start) + 1

    @property
    def diff(self) -> list[str]:
        before, after = self.subject.files[self.file].splitlines(), self.text.splitlines()
        lines = list(difflib.unified_diff(before, after, n=0, lineterm=""))[2:]
        return [f"{line[0]} {line[1:].strip()}" for line in lines if line[0] != "@"]


def _may_mutate(subject: Subject, file: str, lines: str) -> bool:
    return subject.backend == "host" or time_limit.may_mutate(f"{subject.name}/{file}", lines)


def _changes_of(subject: Subject, seed: int) -> Iterator[tuple[str, operators.Change]]:
    """Every change once, in a random order in which the operators take turns."""
    dice = random.Random(f"{seed} {subject.name}")
    in_kernel = syntax.included_by(subject.files, subject.kernel)
    pools = {name: ([], []) for name in dice.sample(operators.OPERATORS, len(operators.OPERATORS))}
    for file, source in subject.files.items():
        for change in operators.changes(source, functools.partial(_may_mutate, subject, file)):
            pools[change.operator][file not in in_kernel].append((file, change))
    while left := [pair for pair in pools.values() if any(pair)]:
        for kernel, planner in left:
            pool = planner if planner and (not kernel or dice.random() < PLANNER_SHARE) else kernel
            yield pool.pop(dice.randrange(len(pool)))


def draw(subjects: list[Subject], seed: int, count: int) -> list[Mutant]:
    """The subjects take turns, so a run that ends early is still spread over them all."""
    rounds = itertools.zip_longest(*(_changes_of(subject, seed) for subject in subjects))
    drawn = (
        (subject, *each)
        for changes in rounds
        for subject, each in zip(subjects, changes, strict=True)
        if each
    )
    return [Mutant(number, *each) for number, each in enumerate(itertools.islice(drawn, count))]
