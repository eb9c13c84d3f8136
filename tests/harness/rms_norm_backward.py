"""rms_norm_backward calls over a wire client, checked against numpy in float64."""

import numpy as np

from harness.tensor import TOLERANCE, Tensor, assert_close

OP = "rms_norm_backward"
SHIPPED = "rms_norm_backward.cuda"
TILE = 256


def exact(dy, x, rstd, weight=None, dresidual=0, weight_offset=0):
    """
    For each gradient of two-dimensional inputs: its value in float64, and the size of the terms
    that may cancel in it. The chain rule is applied to x and rstd as they are, with no x * rstd.
    """
    with np.errstate(all="ignore"):
        g = dy if weight is None else dy * (np.float32(weight) + np.float32(weight_offset))
        drstd = (g * x).sum(-1, keepdims=True)
        direct, through_rstd = g * rstd, drstd * -(rstd**3) * x / x.shape[-1]
        products = dy * x * rstd
        return {
            "dx": (direct + through_rstd + dresidual, abs(direct) + abs(through_rstd)),
            "dweight": (products.sum(0), abs(products).sum(0)),
            "dbias": (dy.sum(0), abs(dy).sum(0)),
        }


def tiles(values):
    width = min(values.shape[-1], TILE)
    rows = values.reshape(-1, values.shape[-1])
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % width))).reshape(-1, width)


def assert_gradient(got, answer, dtype, name):
    """`answer` is one of exact's. Tile by tile, so that a long row cannot hide a bad column."""
    want, terms = answer
    if want.size:
        floor = 5e-7 * np.linalg.norm(tiles(np.where(np.isfinite(want), terms, 0)), axis=-1)
        assert_close(tiles(got), tiles(want), TOLERANCE[dtype], name, floor)


class Backward:
    """
    One call with seeded inputs. Each operand's keyword is a dtype, "same" for x's, or None to leave
    it out. `views` gives operands other strides, offsets or sizes: {"x": {"offset": 1}}.
    """

    def __init__(
        self,
        client,
        sizes,
        dtype="f32",
        *,
        dy="same",
        weight="same",
        dresidual=None,
        dx="same",
        dweight="same",
        dbias=None,
        weight_offset=0,
        views=None,
    ):
        self.client, self.weight_offset = client, weight_offset
        self.m, self.n = int(np.prod(sizes[:-1])), sizes[-1]

        def tensors(*operands):
            return {
                name: Tensor(
                    client.pooled_buffer,
                    name,
                    dtype if kind == "same" else kind,
                    **{"sizes": shape, **(views or {}).get(name, {})},
                )
                for name, kind, shape in operands
                if kind
            }

        self.inputs = tensors(
            ("dy", dy, sizes),
            ("x", dtype, sizes),
            ("rstd", "f32", sizes[:-1] or (1,)),
            ("weight", weight, sizes[-1:]),
            ("dresidual", dresidual, sizes),
        )
        self.outputs = tensors(
            ("dx", dx, sizes), ("dweight", dweight, sizes[-1:]), ("dbias", dbias, sizes[-1:])
        )
        self.fill(np.random.default_rng(list(sizes)))

    def fill(self, random):
        m, n = self.m, self.n
        self.store("x", random.standard_normal((m, n)) * random.uniform(0.5, 8, (m, 1)))
        x = self.values("x")
        rstd = 1 / np.sqrt((x * x).sum(-1, keepdims=True) / max(n, 1) + 1e-6)
        self.store("rstd", rstd)
        # Part of dy follows x, or else a long row's sum would hardly show in dx.
        self.store("dy", random.standard_normal((m, n)) + x * rstd * random.uniform(-1, 1, (m, 1)))
        if "weight" in self.inputs:
            self.store("weight", random.uniform(0.25, 1.75, n) - self.weight_offset)
        if "dresidual" in self.inputs:
            self.store("dresidual", random.standard_normal((m, n)))

    def store(self, name, values):
        self.inputs[name].store(np.reshape(values, self.inputs[name].sizes))

    def values(self, name):
        """As a matrix, which for rstd is a column."""
        tensor = (self.inputs | self.outputs)[name]
        rows = 1 if name in ("weight", "dweight", "dbias") else self.m
        return tensor.values().reshape(rows, 1 if name == "rstd" else self.n)

    def bits(self):
        return {name: tensor.bits().tobytes() for name, tensor in self.outputs.items()}

    def message(self, **fields):
        operands = self.inputs | self.outputs
        return {
            "op": OP,
            "tensors": [tensor.message() | {"name": name} for name, tensor in operands.items()],
            "scalars": [{"name": "weight_offset", "value": self.weight_offset}],
            **fields,
        }

    def run_unchecked(self, **fields):
        for tensor in self.outputs.values():
            tensor.clear()
        return self.client.call(run=self.message(**fields))

    def run(self, **fields):
        outcome = self.run_unchecked(**fields)
        inputs = {name: self.values(name) for name in self.inputs}
        answers = exact(**inputs, weight_offset=self.weight_offset)
        for name, tensor in self.outputs.items():
            assert_gradient(self.values(name), answers[name], tensor.dtype, name)
            assert tensor.gaps_untouched(), f"a write missed {name}"
        for name, tensor in self.inputs.items():
            assert tensor.untouched(), f"{name} changed"
        return outcome
