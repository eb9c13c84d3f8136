"""The messages between a job, its fork server and their workers."""

import contextlib
import importlib
import os
import sys
from dataclasses import dataclass
from typing import Any, Self

import torch

from ovd.torch._guard.records import ClassName, Settings, Verdict


@dataclass(frozen=True)
class Environment:
    """What the job may have changed since its fork server started."""

    path: list[str]
    variables: dict[str, str]
    folder: str | None
    threads: int

    @classmethod
    def capture(cls) -> Self:
        folder = None
        with contextlib.suppress(OSError):
            folder = os.getcwd()
        path = [str(entry) for entry in sys.path]
        return cls(path, dict(os.environ), folder, torch.get_num_threads())

    def apply(self) -> None:
        """Sets all but the number of threads, which a process that forks must leave alone."""
        sys.path[:] = self.path
        for name in os.environ.keys() - self.variables.keys():
            del os.environ[name]
        os.environ.update(self.variables)
        with contextlib.suppress(OSError):
            os.chdir(self.folder or "/")
        importlib.invalidate_caches()


# ---- From the job to the server ----


@dataclass(frozen=True)
class Request:
    """A trial or an isolated call. It comes with two descriptors: its data and the memory gate."""

    id: int
    name: ClassName
    socket: bytes | None
    gpu: int | None
    environment: Environment
    modules: list[str]
    job_waits: bool
    # The job evicts a worker that holds the memory gate before it takes more of the GPU.
    job_evicts: bool
    # The settings of an isolated call. A trial has none yet, as they come with its turn.
    isolated: Settings | None
    # The other classes that are in a trial's data. Each has its proof's notes, or else None.
    others: tuple[tuple[ClassName, dict[str, Any] | None], ...] = ()


@dataclass(frozen=True)
class Hurry:
    """The job has begun to wait for a trial that it requested earlier."""

    id: int


@dataclass(frozen=True)
class Cancel:
    """The job wants none of its trials or idle workers any more."""


# ---- From the server to the job ----


@dataclass(frozen=True)
class Ready:
    """The server has done its imports."""


@dataclass(frozen=True)
class Unforkable:
    """The server's imports have started CUDA. It exits, and the next must import less."""


@dataclass(frozen=True)
class Done:
    """A request has ended. An isolated call that succeeded has its results in a descriptor."""

    id: int
    # None if it was not run, or the daemon did not take a trial's verdict.
    verdict: Verdict | None = None
    # The message of a GuardError.
    error: str | None = None
    # How long a trial ran.
    seconds: float = 0.0


# ---- From the server to a worker ----


@dataclass(frozen=True)
class Task:
    """It comes with the request's descriptors."""

    request: Request
    settings: Settings
    # How many workers have been killed from outside on this request.
    interruptions: int = 0
    # Another worker has a context on this GPU, and the job may lack the room for two.
    shares_gpu: bool = False
    # If set, the worker only adds a script to this verdict. The stage is where it was reached.
    needs_script: Verdict | None = None
    failed_stage: str = ""


# ---- From a worker to the server ----


@dataclass(frozen=True)
class Stage:
    """What the worker does from now on. trial.Monitor explains `kind`."""

    kind: str
    text: str
    # In a compile, the host memory that is not the compiler's.
    other_bytes: int = 0


@dataclass(frozen=True)
class OnDeath:
    verdict: Verdict | None


@dataclass(frozen=True)
class Imported:
    """These modules started no CUDA, thread or process, so the server may import them too."""

    modules: list[str]


@dataclass(frozen=True)
class Finished:
    """A task's end. An isolated call that succeeded has its results in a descriptor."""

    verdict: Verdict
    # The message of a GuardError.
    error: str | None = None
    is_reusable: bool = False
