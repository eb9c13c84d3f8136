"""A daemon of one job's own, and making a live call on one of its overrides."""

import contextlib
import shutil
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.daemon import Daemon
from harness.tensor import Tensor
from harness.wire import Client
from mutation import calls
from mutation.cases import Case

SETTINGS = {
    "allow_slower": True,
    "audit": "0%",
    # The time limits in a CUDA kernel take registers, which may make it spill.
    "max_local_bytes": "16KiB",
}
CALL_TIMEOUT_S = 120
# Far rows take several GiB of a GPU, so the jobs take turns.
FAR_ROWS_LOCK = threading.Lock()


class OutOfTimeError(Exception):
    pass


@dataclass
class Answer:
    """`wrong` is what numpy or a canary found. `live` marks a denial after the trial."""

    served: bool
    reason: str
    detail: str
    live: bool
    wrong: str
    # The dtype and the bits of each.
    outputs: list[tuple[str, np.ndarray]]


class OverrideClient(Client):
    """Has each call of the harness wait for one override, and keeps the outcome."""

    def __init__(self, path: Path, override: str) -> None:
        self.override, self.moved, self.outcome = override, {}, None
        super().__init__(path)

    def send(self, fds: Any = (), timeout: float | None = None, **body: Any) -> int:
        if run := body.get("run"):
            tensors = [tensor | self.moved.get(tensor["name"], {}) for tensor in run["tensors"]]
            body["run"] = run | {"wait": True, "only": self.override, "tensors": tensors}
        return super().send(fds, timeout, **body)

    def result(self, request_id: int) -> Any:
        body = super().result(request_id)
        if body.DESCRIPTOR.name == "Outcome":
            self.outcome = body
        return body

    def spread_rows(self, tensor: Tensor) -> None:
        """Has calls read a copy of this input, whose last row is past element 2^31."""
        axis = int(np.argmax(tensor.strides))
        count, step, size = tensor.sizes[axis], tensor.strides[axis], tensor.item_bytes
        strides = list(tensor.strides)
        strides[axis] += (2**31 // (count - 1) // 256 + 1) * 256
        buffer = self.device_buffer(tensor.offset + ((count - 1) * strides[axis] + step) * size)
        for row in range(count):
            data = tensor.stored[tensor.offset + row * step * size :][: step * size]
            buffer.memory.write(data, tensor.offset + row * strides[axis] * size)
        self.moved[tensor.name] = {"buffer": buffer.id, "offset": tensor.offset, "strides": strides}


class Runner:
    """Its daemon has the overrides in `originals`, and the mutant that is in `folder`."""

    def __init__(self, backend: str, programs: Path, originals: Path, deadline: float) -> None:
        self.daemon = Daemon(backend, programs=programs, args=["--busy-poll", "off"], **SETTINGS)
        self.deadline, self.folder = deadline, self.daemon.folder / "mutants"
        self.daemon.overrides = [originals, self.folder]
        self.folder.mkdir()

    def load(self) -> None:
        if not self.daemon.process:
            self.daemon.start()
            return
        with Client(self.daemon.socket) as client:
            client.call(reload_policy={})

    def stop(self) -> None:
        """The next load starts new processes, which no mutant can have damaged."""
        if self.daemon.process:
            self.daemon.stop()

    def close(self) -> None:
        try:
            self.stop()
        finally:
            shutil.rmtree(self.daemon.folder)

    def time_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTimeError
        return left

    def call(self, override: str, op: str, case: Case, variation: calls.Variation) -> Answer:
        with (
            FAR_ROWS_LOCK if variation.far_rows else contextlib.nullcontext(),
            OverrideClient(self.daemon.socket, override) as client,
        ):
            client.socket.settimeout(min(self.time_left(), CALL_TIMEOUT_S))
            call, wrong = calls.build(client, op, case, variation), ""
            if variation.far_rows:
                client.spread_rows(call.first_input)
            try:
                with np.errstate(all="ignore"):
                    call.run()
            except AssertionError as error:
                wrong = str(error).strip().splitlines()[0]
            except TimeoutError:
                self.time_left()
                raise
            outcome = client.outcome
            denials = client.denials() if outcome.denial else []
            return Answer(
                served=outcome.served_by == override,
                reason=outcome.reason,
                detail=outcome.detail,
                live=any(denial.live for denial in denials if denial.id == outcome.denial),
                wrong=wrong,
                outputs=[(tensor.dtype, tensor.bits()) for tensor in call.outputs],
            )
