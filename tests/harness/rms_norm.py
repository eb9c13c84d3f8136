"""rms_norm calls over a wire client, checked against numpy in float64."""

import math
import threading

import numpy as np

from harness import stays_true, wait_until

STORAGE = {"f32": np.uint32, "f16": np.uint16, "bf16": np.uint16}
TOLERANCE = {"f32": 1e-5, "f16": 1e-3, "bf16": 4e-3}
# Fills every byte of a buffer that is not an input's element. It is finite in every dtype.
CANARY = 0x5A
GUARD_BYTES = 64


def to_bits(values, dtype):
    if dtype == "f16":
        return np.asarray(values, np.float16).view(np.uint16)
    bits = np.asarray(values, np.float32).view(np.uint32)
    # Truncating will do for inputs: exact answers are worked out from what was stored.
    return bits if dtype == "f32" else (bits >> 16).astype(np.uint16)


def from_bits(bits, dtype):
    if dtype == "bf16":
        bits = bits.astype(np.uint32) << 16
    with np.errstate(invalid="ignore"):
        return bits.view(np.float16 if dtype == "f16" else np.float32).astype(np.float64)


def exact(x, weight=None, eps=1e-6):
    """y and rstd, in float64."""
    with np.errstate(all="ignore"):
        rstd = 1 / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps)
        return x * rstd * (1 if weight is None else weight), rstd


def assert_close(got, want, tolerance, name):
    """Row by row, so that one bad row cannot hide. Non-finite must match non-finite."""
    finite = np.isfinite(want)
    assert np.array_equal(np.isfinite(got), finite), f"{name} is finite in the wrong places"
    got, want = np.where(finite, got, 0), np.where(finite, want, 0)
    error, size = np.linalg.norm(got - want, axis=-1), np.linalg.norm(want, axis=-1)
    wrong = np.flatnonzero(error > tolerance * size + 1e-7)
    assert not wrong.size, f"{name} is wrong in {wrong.size} rows, first in row {wrong[0]}"


class Tensor:
    """A view in a buffer of its own. `offset` and `strides` count elements."""

    def __init__(self, allocate, name, dtype, sizes, strides=None, offset=0):
        self.name, self.dtype, self.sizes = name, dtype, tuple(sizes)
        self.given_strides = strides
        self.strides = strides or [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
        self.item_bytes = STORAGE[dtype]().itemsize
        self.offset = offset * self.item_bytes
        last = sum(max(n - 1, 0) * step for n, step in zip(sizes, self.strides, strict=True))
        self.bytes = self.offset + (last + 1) * self.item_bytes + GUARD_BYTES
        self.buffer = allocate(self.bytes)

    def message(self):
        return {
            "name": self.name,
            "buffer": self.buffer.id,
            "offset": self.offset,
            "dtype": f"DTYPE_{self.dtype.upper()}",
            "sizes": self.sizes,
            "strides": self.given_strides or [],
        }

    def _view(self, raw):
        strides = [stride * self.item_bytes for stride in self.strides]
        return np.ndarray(self.sizes, STORAGE[self.dtype], raw, self.offset, strides)

    def _image(self, bits=None):
        raw = np.full(self.bytes, CANARY, np.uint8)
        if bits is not None:
            self._view(raw)[...] = bits
        return raw

    def raw(self):
        return self.buffer.memory.read(self.bytes)

    def bits(self):
        return self._view(self.raw()).copy()

    def values(self):
        return from_bits(self.bits(), self.dtype)

    def store(self, values):
        self.stored = self._image(to_bits(values, self.dtype))
        self.buffer.memory.write(self.stored)

    def clear(self):
        self.stored = self._image()
        self.buffer.memory.write(self.stored)

    def untouched(self):
        return np.array_equal(self.raw(), self.stored)

    def gaps_untouched(self):
        return np.array_equal(self.raw(), self._image(self.bits()))


class RmsNorm:
    """
    One call with seeded inputs. `weight` is a dtype, "same" or None. `memory` is "memfd", "device"
    or "vmm". `views` gives operands other strides, offsets or sizes: {"x": {"offset": 1}}.
    """

    def __init__(
        self,
        client,
        sizes,
        dtype="f32",
        weight="same",
        rstd=True,
        eps=1e-6,
        memory="memfd",
        views=None,
    ):
        self.client, self.eps = client, eps
        allocate = getattr(client, f"{memory}_buffer")

        def tensor(name, dtype, sizes):
            return Tensor(allocate, name, dtype, **{"sizes": sizes, **(views or {}).get(name, {})})

        random = np.random.default_rng(list(sizes))
        self.x = tensor("x", dtype, sizes)
        # Rows differ in scale, so that a kernel which mixes them up cannot pass.
        self.x.store(random.standard_normal(sizes) * random.uniform(0.5, 8, (*sizes[:-1], 1)))
        self.weight = None
        if weight:
            self.weight = tensor("weight", dtype if weight == "same" else weight, sizes[-1:])
            self.weight.store(random.uniform(0.25, 1.75, sizes[-1]))
        self.y = tensor("y", dtype, sizes)
        self.rstd = tensor("rstd", "f32", sizes[:-1] or (1,)) if rstd else None
        self.inputs = [tensor for tensor in (self.x, self.weight) if tensor]
        self.outputs = [tensor for tensor in (self.y, self.rstd) if tensor]

    def message(self, **fields):
        return {
            "op": "rms_norm",
            "tensors": [tensor.message() for tensor in self.inputs + self.outputs],
            "scalars": [{"name": "eps", "value": self.eps}],
            **fields,
        }

    def send(self, timeout=None, **fields):
        """Clears the outputs and sends the request. Returns its id."""
        for tensor in self.outputs:
            tensor.clear()
        return self.client.send(run=self.message(**fields), timeout=timeout)

    def finish(self, request_id):
        """Waits for the outcome, and checks the outputs."""
        outcome = self.client.result(request_id)
        self.check()
        return outcome

    def run(self, **fields):
        return self.finish(self.send(**fields))

    def start_spinning(self, **fields):
        """Sends a call that tests/faulty's spin serves. Returns its id once y is changing."""
        request_id = self.send(wait=True, **fields)
        wait_until(lambda: not self.y.untouched(), "the kernel to start")
        seen = self.y.raw()
        wait_until(lambda: not np.array_equal(self.y.raw(), seen), "the kernel to spin")
        return request_id

    def assert_settled(self):
        seen = self.y.raw()
        stays_true(lambda: np.array_equal(self.y.raw(), seen), "nothing writes to y")

    def check(self):
        y, rstd = exact(self.x.values(), self.weight and self.weight.values(), self.eps)
        assert_close(self.y.values(), y, TOLERANCE[self.y.dtype], "y")
        if self.rstd:
            assert_close(self.rstd.values().reshape(rstd.shape), rstd, TOLERANCE["f32"], "rstd")
        assert all(tensor.untouched() for tensor in self.inputs), "an input changed"
        assert all(tensor.gaps_untouched() for tensor in self.outputs), "a write missed its tensor"


class Bystander:
    """Another client, which makes checked calls for as long as the `with` block lasts."""

    def __init__(self, daemon, sizes=(64, 64), **fields):
        self.call, self.fields = RmsNorm(daemon.connect(), sizes), fields
        self.outcomes, self.error = [], None
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self._work)

    def _work(self):
        try:
            while not self.stop.wait(0.005):
                self.outcomes.append(self.call.run(**self.fields))
        except Exception as error:
            self.error = error

    def __enter__(self):
        self.outcomes.append(self.call.run(wait=True, **self.fields))
        self.thread.start()
        return self

    def __exit__(self, failure, *_):
        self.stop.set()
        self.thread.join()
        if self.error:
            raise self.error
        if not failure:
            self.outcomes.append(self.call.run(**self.fields))


def verdict(outcome):
    return outcome.served_by, outcome.reason
