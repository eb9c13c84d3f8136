"""The class of a guard's call, and the cases and inputs that stand for it in a trial."""

import collections
import math
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from harness import both_backends
from ovd.torch._guard.calls.call_class import describe, leaves, modes, rebuild
from ovd.torch._guard.data.cases import cases
from ovd.torch._guard.data.fenced_memory import Memory
from ovd.torch._guard.data.inputs import make, snapshot
from ovd.torch._guard.records import GuardError, Options


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def class_of(*args, varying=(), **options):
    return describe(args, {}, Options(**options), frozenset(varying)).class_keys


def tried(*args, varying=(), **options):
    """Each case of the call with its arguments, after the call has been sent as to a worker."""
    options = Options(**options)
    call = describe(args, {}, options, frozenset(varying))
    call, values = pickle.loads(pickle.dumps((call, snapshot(call, args, {}))))
    return [(case, make(case, None)[0]) for case in cases(call, values, options)]


def rope(m, device):
    q, k = (randn(3, m, heads, 16, device=device).transpose(1, 2) for heads in (4, 2))
    angles = (torch.arange(m, device=device)[:, None] * 0.9 ** torch.arange(8.0).to(device))[None]
    return q, k, angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2)


def check_rope(q, k, cos, sin):
    assert q.transpose(1, 2).is_contiguous()
    assert (q.shape[1], k.shape[1]) == (4, 2)
    assert torch.equal(cos[..., :8], cos[..., 8:])
    return q * cos[:, None] + k.repeat(1, 2, 1, 1) * sin[:, None]


def labels(m, device):
    return torch.randint(500, (m,)).index_fill(0, torch.arange(0, m, 3), -100).to(device)


def check_groups(x, w, offsets):
    assert offsets[-1] == len(x)
    return torch.cat([rows @ w[i] for i, rows in enumerate(x.tensor_split(offsets[:-1].tolist()))])


def check_scatter(x, order):
    assert sorted(order.tolist()) == list(range(len(x)))
    return x[order]


def check_counts(x, counts):
    return torch.cat(x.split(counts.tolist()))


def attention(m, device):
    mask = torch.full((m, m), -math.inf, device=device).triu(1).expand(2, 1, m, m)
    return *(randn(2, 4, m, 16, device=device) for _ in "qkv"), mask


def check_attention(q, k, v, mask):
    assert ((mask == 0) | (mask == -math.inf)).all()
    return F.scaled_dot_product_attention(q, k, v, mask)


def check_halves(gate, up):
    assert up.data_ptr() - gate.data_ptr() == 4 * 24
    assert gate.stride() == up.stride() == (48, 1)
    return gate * up


def check_twice(x, y):
    assert x is y
    return x


def check_size(x, count):
    assert count == x.numel()
    return x


def check_probabilities(p):
    torch.testing.assert_close(p.sum(-1), p.new_ones(len(p)))
    return p


def fp8(m, device):
    x = (randn(m, 256, device=device) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    return x, 2.0 ** torch.randint(-9, -3, (m, 2), device=device)


def check_fp8(x, scale):
    assert (torch.frexp(scale).mantissa == 0.5).all()
    return x.float().unflatten(1, (2, 128)) * scale[..., None]


# Makes a call with m rows, and computes something that fails or is not finite for invalid inputs.
CALLS = {
    "norm": (
        lambda m, d: (randn(3, m, 64, device=d), torch.ones(64, device=d), 1e-6),
        lambda x, w, eps: F.rms_norm(x, w.shape, w, eps),
    ),
    "rope": (rope, check_rope),
    "weight first": (
        lambda m, d: (randn(500, 32, device=d), randn(m, 32, device=d), labels(m, d)),
        lambda w, x, y: F.cross_entropy(x @ w.T, y),
    ),
    "flat labels": (
        lambda m, d: (randn(2, m, 500, device=d), labels(2 * m, d)),
        lambda x, y: F.cross_entropy(x.flatten(0, 1), y),
    ),
    "product": (lambda m, d: (randn(m, 32, device=d), randn(32, 100, device=d)), torch.mm),
    "attention": (attention, check_attention),
    "embedding": (
        lambda m, d: (randn(50, 8, device=d), torch.randint(50, (2, m), device=d)),
        lambda table, ids: table[ids],
    ),
    "scatter": (lambda m, d: (randn(m, 8, device=d), torch.randperm(m, device=d)), check_scatter),
    "offsets": (
        lambda m, d: (
            randn(m, 8, device=d),
            randn(3, 8, 4, device=d),
            torch.tensor([16, 48, m], dtype=torch.int32, device=d),
        ),
        check_groups,
    ),
    "counts": (
        lambda m, d: (randn(m, 8, device=d), torch.tensor([m - 9, 0, 9], dtype=torch.int32)),
        check_counts,
    ),
    "fp8": (fp8, check_fp8),
    "halves": (lambda m, d: randn(m, 48, device=d).chunk(2, -1), check_halves),
    "twice": (lambda m, d: (randn(m, 8, device=d),) * 2, check_twice),
    "size": (lambda m, d: (randn(m, 8, device=d), m * 8), check_size),
    "expanded": (lambda m, d: (randn(m, 8, device=d), randn(8, device=d).expand(m, 8)), torch.add),
    "overlapping": (lambda m, d: (randn(2 * m + 6, device=d).unfold(0, 8, 2),), torch.tanh),
    "shifted": (lambda m, d: (randn(2, m + 1, 16, device=d)[:, 1:],), torch.tanh),
    "host scalar": (lambda m, d: (randn(m, device=d), torch.tensor(0.5)), torch.mul),
    "logarithm": (lambda m, d: (torch.rand(m, 8, device=d) + 1e-3,), torch.log),
    "inverse sine": (lambda m, d: (torch.rand(m, 8, device=d) * 2 - 1,), torch.asin),
    "probabilities": (lambda m, d: (randn(m, 8, device=d).softmax(-1),), check_probabilities),
    "complex": (lambda m, d: (randn(m, 8, dtype=torch.complex128, device=d),), torch.abs),
}


@pytest.mark.parametrize("kind", CALLS)
@both_backends
def test_every_case_is_a_valid_call_of_the_class(kind, device):
    arguments, compute = CALLS[kind]
    args = arguments(100, device)
    call = describe(args, {}, Options())
    assert class_of(*arguments(111, device)) == call.class_keys
    assert class_of(*arguments(300, device)) != call.class_keys

    every = tried(*args)
    for case, made in every:
        assert case.round == "signed" or compute(*made).isfinite().all(), case.text
        assert case.is_doubtful or class_of(*made) == call.class_keys, case.text
        with Memory(call.device, "end") as memory:
            fenced = make(case, memory)[0]
            for a, b in zip(made, fenced, strict=True):
                if isinstance(a, torch.Tensor):
                    assert a.stride() == b.stride()
                    assert torch.equal(a.to(torch.complex128), b.to(torch.complex128))
            assert memory.stray_write() is None
    assert call.class_keys.startswith(f"m={max(case.tokens for case, _ in every)} ")
    assert len(every) <= 18


def test_counts_reach_each_specialisation_and_both_ends():
    every = [case for case, _ in tried(randn(20, 50, 8), randn(8))]
    assert not any(case.is_doubtful for case in every)
    assert (min(case.tokens for case in every), max(case.tokens for case in every)) == (520, 1024)
    kinds = {tuple(size % 16 == 0 for size in case.axes) for case in every}
    assert len(kinds) == 4


@pytest.mark.parametrize(
    "other",
    [
        lambda: (randn(100, 65), 2),
        lambda: (randn(100, 64).half(), 2),
        lambda: (randn(64, 100).T, 2),
        lambda: (randn(100, 128)[:, :64], 2),
        lambda: (randn(6401)[1:].view(100, 64), 2),
        lambda: (randn(1, 100, 64), 2),
        lambda: (randn(100, 64).requires_grad_(), 2),
        lambda: (randn(100, 64), 3),
        lambda: (randn(100, 64), 2.0),
        lambda: (randn(100, 64), [2]),
    ],
)
def test_what_may_change_a_kernel_changes_the_class(other):
    assert class_of(*other()) != class_of(randn(100, 64), 2)


def test_a_weight_as_long_as_the_batch_keeps_its_size():
    x, w = randn(64, 64), randn(64)
    assert class_of(x, w) == class_of(x[:50], w)
    assert class_of(x, randn(64, 8)) == class_of(x[:50], randn(64, 8))
    square = torch.nn.Parameter(randn(64, 64))
    assert class_of(square, x) == class_of(square, x[:50])


@pytest.mark.parametrize(
    "args",
    [
        lambda: (randn(64, 64), 64, 64),
        lambda: (randn(100, 8), torch.Size([100, 8])),
        lambda: (randn(100, 8), torch.tensor([99, 0])),
        lambda: (randn(4, 32, 32),),
    ],
)
def test_guesses_are_doubtful(args):
    every = [case for case, _ in tried(*args())]
    assert not any(case.is_doubtful for case in every if case.is_own_size)
    assert all(case.is_doubtful for case in every if case.axes[-1] != every[0].axes[-1])


@pytest.mark.parametrize("sizes", [(), (0, 8), (5, 0), (1, 1), (2,)])
@both_backends
def test_tensors_with_few_elements(sizes, device):
    for _, (x,) in tried(randn(sizes, device=device)):
        assert x.dim() == len(sizes)
        assert x.isfinite().all()


@both_backends
def test_generated_values_follow_the_live_ones(device):
    live = 30 * randn(100, 64, device=device), -torch.rand(64, device=device), torch.zeros(64)
    rounds = {case.round: args for case, args in tried(*live) if case.is_own_size}
    x, negative, bias = rounds["generated"]
    assert 27 < x.std() < 33
    assert not torch.equal(x, live[0])
    assert (negative <= 0).all()
    assert bias.std() > 0.5
    assert all(map(torch.equal, rounds["live"], live))
    assert rounds["small"][0].std(-1).min() < 2e-5


def test_large_rows_overflow_a_naive_softmax():
    large = next(args[0] for case, args in tried(randn(4, 256)) if case.round == "large")
    assert large.exp().isinf().any()


@pytest.mark.parametrize("hidden", [-math.inf, -1e9, -1e4])
def test_masked_elements_do_not_set_the_scale(hidden):
    mask = torch.zeros(100, 64).masked_fill(torch.rand(100, 64) < 0.3, hidden)
    _, (x, made) = tried(randn(100, 64) + mask, mask)[0]
    assert x.abs().max() < 6
    assert torch.equal(made, mask)


def test_a_scale_of_one_is_varied_and_a_count_is_not():
    _, (_, scale, count) = tried(randn(4, 8), torch.tensor(1.0), torch.tensor(12.0))[0]
    assert 0.5 <= scale < 1
    assert count == 12


def test_an_accumulator_stays_zero():
    for _, (_, out) in tried(randn(100, 8), torch.zeros(8), parameters=("x", "out")):
        assert not out.any()


@both_backends
def test_large_values_are_sampled_and_indices_are_not(device):
    args = torch.full((9000, 4096), 3.0, dtype=torch.bfloat16, device=device), labels(9000, device)
    call = describe(args, {}, Options())
    values = snapshot(call, args, {})
    assert len(pickle.dumps(values)) < 1 << 20
    every = list(cases(call, values, Options()))
    assert not any(case.is_live for case in every)
    x, y = make(every[0], None)[0]
    assert torch.equal(y, args[1])
    assert 1.5 <= x.min() < x.max() <= 3
    assert not torch.equal(x[0], x[256])


def test_varying_scalars():
    x = randn(100, 8)
    assert class_of(x, 7, 0.1, varying=[1, 2]) == class_of(x, 100, 3.0, varying=[1, 2])
    assert class_of(x, 7, varying=[1]) != class_of(x, 2**31, varying=[1])
    others = [(case, args[1]) for case, args in tried(x, 7, varying=[1]) if args[1] != 7]
    assert {value for _, value in others} == {1, 16, 6}
    assert all(case.is_doubtful and case.has_other_scalars for case, _ in others)


def test_make_valid_repeats_and_leaves_the_random_state():
    def make_valid(x, rows):
        rows.random_(len(x))

    args = randn(100, 8, requires_grad=True), torch.tensor([99, 0, 5])
    state = torch.get_rng_state()
    for case, (x, rows) in tried(*args, make_valid=make_valid):
        assert not case.is_doubtful
        assert x.requires_grad
        assert torch.equal(rows, make(case, None)[0][1])
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(GuardError, match="make_valid raised TypeError"):
        tried(*args, make_valid=lambda x: None)


def test_declared_tokens():
    options = {"tokens": {"q": -2, "cache": 1, "bias": 0}, "parameters": ("q", "cache", "bias")}

    def call(length):
        return randn(4, 1, 8), (randn(4, length, 8), randn(4, length, 8)), None

    assert class_of(*call(70), **options) == class_of(*call(128), **options)
    for case, (q, (k, v), _) in tried(*call(70), **options):
        assert (q.shape, k.shape, v.shape) == ((4, 1, 8), *[(4, case.tokens, 8)] * 2)
    assert class_of(randn(70, 8), tokens={}) != class_of(randn(71, 8), tokens={})


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ({"y": 0}, "'y', which is none of the arguments x, eps"),
        ({5: 0}, "5, which is none"),
        ({"eps": 0}, "eps, which is not a tensor"),
        ({"x": 2}, "dimension 2 of x, which has 2"),
        ({0: (0, -2)}, "twice"),
        ({"x": "rows"}, "'rows' for x"),
        ({None: 0}, "name or position"),
        (0, "expected a dict"),
    ],
)
def test_bad_tokens(tokens, message):
    with pytest.raises(GuardError, match=message):
        class_of(randn(4, 8), 0.1, tokens=tokens, parameters=("x", "eps"))


def test_containers():
    pair = collections.namedtuple("Pair", "a b")
    args, kwargs = ([1, pair(2, {"k": 3})], torch.Size([4])), {"z": None}
    assert leaves(args, kwargs) == [1, 2, 3, (4,), None]
    assert rebuild(args, kwargs, "abcde") == ((["a", pair("b", {"k": "c"})], "d"), {"z": "e"})
    with pytest.raises(TypeError, match=r"argument x\[1\] is of type object"):
        describe(([0, object()],), {}, Options(parameters=("x",)))


def test_what_cannot_be_tried():
    with warnings.catch_warnings(action="ignore"):
        for x in randn(4, device="meta"), randn(4).to_sparse(), randn(4).cfloat().conj(), 4:
            assert describe((x,), {}, Options()).device is None
    torch.vmap(lambda x: x * (describe((x,), {}, Options()).device is None))(randn(2, 2))


@both_backends
def test_modes_are_the_jobs(device):
    x = randn(4, 4, device=device)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        call = describe((x,), {}, Options())
    assert call.class_keys != class_of(x)
    with modes(call):
        assert (x @ x).dtype == torch.bfloat16
        assert (x @ x).is_inference()
    assert torch.is_grad_enabled()
