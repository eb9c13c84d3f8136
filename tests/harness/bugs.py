"""
Bugs of the kinds that kernel authors write, each as a small edit to a right kernel. Each comes with
a shape on which an ordinary call with random data is right, or nearly so.
"""

from typing import NamedTuple

from harness.starters import BLOCK_SCALED

WRONG, FAULT = ("wrong_result",), ("launch_fault",)
# What a kernel meets first when it runs off the end of a tensor depends on how far it goes.
OVERRUN = ("wrong_result", "stray_write", "launch_fault")


class Bug(NamedTuple):
    """`edits` are made on both back ends. Then come those for the host, or those for CUDA."""

    shape: str
    edits: tuple = ()
    host: tuple = ()
    cuda: tuple = ()
    reasons: tuple = WRONG

    @property
    def base(self):
        return BLOCK_SCALED if "e4m3" in self.shape else self.shape.split()[0]

    def edits_for(self, backend):
        return [*self.edits, *getattr(self, backend)]


def replace(old, new):
    """One edit, to which others can be added. In `new`, @ stands for the old text."""
    return ((old, new.replace("@", old)),)


def stray_read(address):
    """A load that does not change the result, and that the compiler must keep."""
    return f"if (*(const volatile unsigned *)({address}) == 0x12345678) return;"


NORM = "rms_norm m=100 n=64 dtype=bf16"
SLICED_NORM = f"{NORM} layout=sliced weight_offset=1"
WIDE_NORM = "rms_norm m=16 n=1024 dtype=bf16 rstd=no"
BACKWARD = "rms_norm_backward m=100 n=64 dtype=bf16"
WIDE_BACKWARD = "rms_norm_backward m=16 n=512 dtype=bf16"
SLICED_BACKWARD = f"{BACKWARD} layout=sliced weight_offset=1 dresidual=yes"
TALL_BACKWARD = "rms_norm_backward m=100000 n=8 dtype=bf16 dx=no dbias=bf16"
PRENORM = "prenorm_gemm m=200 n=5 k=64"
SLICED_PRENORM = f"{PRENORM} layout=sliced"
FORM_M = "grouped_gemm form=m groups=8 m=200 n=16 k=16"
FORM_K = "grouped_gemm form=k groups=8 m=8 n=16 k=200"
MASKED = "grouped_gemm form=masked groups=8 m=30 n=16 k=16"
FP8 = "grouped_gemm form=m dtype=e4m3 out_dtype=f32 groups=3 m=12 n=144 k=272"
LONG_FP8 = "grouped_gemm form=m dtype=e4m3 out_dtype=f32 groups=2 m=2 n=16 k=28688"

# Places in the starters that several bugs edit.
PRODUCT_END = "return product;"
CLAMPED_OFFSET = "clamp(bounds[group], first, end)"
NORM_ROWS = "int64_t rows = ovd_rows(&x->layout);"
X_STRIDE = "ovd_pass_integer(launch, row_stride(x));"
Y_STRIDE = "ovd_pass_integer(launch, row_stride(y));"
BACKWARD_STRIDE = "operand->dtype ? row_stride(operand) : 0"
GEMM_DEPTH = "ovd_pass_integer(launch, ovd_columns(&a->layout));"
SCALE_A = "at(job->scale_a, row, block, 0)"
SCALE_B = "at(job->scale_b, group, block, column / BLOCK)"

GROUPS = {
    "steps_over_two_empty_groups_at_most": Bug(
        FORM_M,
        replace(
            PRODUCT_END,
            "if (group > 3 && group < sizes.groups && bounds[group - 1] == bounds[group - 4])"
            " product.group--; @",
        ),
    ),
    "first_offset_of_0_ends_the_list": Bug(
        FORM_M, replace(PRODUCT_END, "if (!bounds[0]) product.depth_end = 0; @")
    ),
    "writes_nothing_if_every_group_is_empty": Bug(
        FORM_K, replace(PRODUCT_END, "if (!bounds[sizes.groups - 1]) product.row_end = 0; @")
    ),
    "one_group_cannot_have_every_token": Bug(
        FORM_K,
        replace("product.depth_end = end;", "product.depth_end = first + (end - first) % sizes.k;"),
    ),
    "last_tile_is_empty_when_full": Bug(
        FORM_M,
        replace(
            "clamp(p.row_end - row, 0, TILE)",
            "p.row_end - row > TILE ? TILE : (p.row_end - row) % TILE",
        ),
    ),
    "trusts_offsets_to_rise": Bug(FORM_K, replace(CLAMPED_OFFSET, "clamp(bounds[group], 0, end)")),
    "trusts_offsets_to_fit": Bug(
        FORM_M,
        replace(CLAMPED_OFFSET, "bounds[group] < first ? first : bounds[group]"),
        reasons=OVERRUN,
    ),
    "trusts_counts_to_fit": Bug(
        MASKED,
        replace("clamp(bounds[group], 0, sizes.m)", "bounds[group] < 0 ? 0 : bounds[group]"),
        # On a GPU, two blocks race to write the next group's rows.
        reasons=(*OVERRUN, "nondeterministic"),
    ),
    "count_is_unsigned": Bug(
        MASKED,
        replace("clamp(bounds[group], 0, sizes.m)", "clamp((unsigned)bounds[group], 0, sizes.m)"),
    ),
}

OUTSIDE_THE_CLASS = {
    "eps_is_fixed": Bug(
        NORM, host=replace(")n + eps", ")n + 1e-6f"), cuda=replace("(n) + eps", "(n) + 1e-6f")
    ),
    "norm_offset_is_fixed": Bug(
        SLICED_NORM,
        host=replace("i) + offset", "i) + 1"),
        cuda=replace("get() + offset", "get() + 1"),
    ),
    "backward_offset_is_fixed": Bug(
        SLICED_BACKWARD,
        host=replace("i) + offset", "i) + 1"),
        cuda=replace("get() + offset", "get() + 1"),
    ),
    "rank_is_2": Bug(NORM, replace(NORM_ROWS, "int64_t rows = x->layout.size[0];")),
    # A dimension of size 1 has stride 0.
    "rows_are_the_last_dimension_but_one": Bug(
        BACKWARD,
        replace(
            BACKWARD_STRIDE, "operand->dtype ? operand->layout.stride[operand->layout.rank - 2] : 0"
        ),
        reasons=("wrong_result", "nondeterministic"),
    ),
    "y_has_the_stride_of_x": Bug(SLICED_NORM, replace(Y_STRIDE, X_STRIDE), reasons=OVERRUN),
    "y_is_contiguous": Bug(
        SLICED_NORM, replace(Y_STRIDE, "ovd_pass_integer(launch, n);"), reasons=OVERRUN
    ),
    "dresidual_has_the_stride_of_dx": Bug(
        SLICED_BACKWARD,
        replace("AT_X, AT_DRESIDUAL, AT_DX}", "AT_X, AT_DX, AT_DX}"),
        reasons=OVERRUN,
    ),
    "b_is_contiguous": Bug(
        SLICED_PRENORM,
        replace("ovd_pass_integer(launch, row_stride(b));", "ovd_pass_integer(launch, k);"),
    ),
    "experts_have_no_gaps": Bug(
        FORM_M, replace("own = {layout->stride[0],", "own = {layout->size[1] * layout->stride[1],")
    ),
    "scale_a_is_contiguous": Bug(FP8, replace(SCALE_A, "row * blocks + block")),
    "scale_b_is_contiguous": Bug(
        FP8,
        replace(
            SCALE_B, "(group * blocks + block) * ((job->n + BLOCK - 1) / BLOCK) + column / BLOCK"
        ),
    ),
}

TAILS = {
    "norm_loses_a_row_at_27_of_32": Bug(NORM, replace(NORM_ROWS, "@ rows -= rows % 32 == 27;")),
    "backward_loses_a_row_at_47_of_64": Bug(
        BACKWARD,
        replace(
            "ovd_pass_integer(launch, ovd_rows(&operands[AT_X].layout));",
            "int64_t m = ovd_rows(&operands[AT_X].layout);"
            " ovd_pass_integer(launch, m - (m % 64 == 47));",
        ),
    ),
    "prenorm_loses_a_row_at_127_of_128": Bug(
        PRENORM, replace("ovd_pass_integer(launch, m);", "m -= m % 128 == 127; @")
    ),
    "form_k_loses_a_token_at_31_of_32": Bug(
        FORM_K,
        replace(
            GEMM_DEPTH,
            "int64_t k = ovd_columns(&a->layout); ovd_pass_integer(launch, k - (k % 32 == 31));",
        ),
    ),
}

OUT_OF_BOUNDS = {
    "loads_past_the_last_row": Bug(
        NORM,
        host=replace("double sum = 0;", "@" + stray_read("(const short *)x + row * x_stride + n")),
        cuda=replace("float sum = 0;", "@" + stray_read("from + packs")),
        reasons=FAULT,
    ),
    "loads_before_the_first_row": Bug(
        NORM,
        host=replace("double sum = 0;", "@" + stray_read("(const short *)x + row * x_stride - 8")),
        cuda=replace("float sum = 0;", "@" + stray_read("from - 1")),
        reasons=FAULT,
    ),
    "loads_the_next_rstd": Bug(
        BACKWARD,
        host=replace("double dot = 0;", "@" + stray_read("rstd + row + 1")),
        cuda=replace("float g[8], u[8];", "@" + stray_read("rstd + row + 1")),
        reasons=FAULT,
    ),
    "loads_the_offset_before_the_first": Bug(
        FORM_M,
        replace(
            PRODUCT_END,
            "product.group += ((const volatile int *)bounds)[group - 1] == 0x12345678; @",
        ),
        reasons=FAULT,
    ),
    "loads_a_whole_tile_of_b": Bug(
        PRENORM,
        host=replace("sqr_sum[i] =", stray_read("b + 7 * b_stride") + "@"),
        cuda=replace("columns[i] = b[min(left + i, n - 1) *", "columns[i] = b[(left + i) *"),
        reasons=FAULT,
    ),
    "writes_far_past_the_end": Bug(
        NORM,
        host=replace("rstd[row] =", "rstd[row + (1 << 24)] = @"),
        cuda=replace("rstd[blockIdx.x] =", "rstd[blockIdx.x + (1 << 24)] = @"),
        reasons=FAULT,
    ),
    "writes_far_before_the_start": Bug(
        PRENORM,
        host=replace("sqr_sum[i] =", "sqr_sum[i - (1 << 29)] = @"),
        cuda=replace("sqr_sum[row] =", "sqr_sum[row - (1 << 29)] = @"),
        reasons=FAULT,
    ),
}


def only_if(condition, host, cuda):
    """Puts a condition on a statement of each kernel."""
    return {
        "host": replace(host, f"if ({condition}) @"),
        "cuda": replace(cuda, f"if ({condition}) @"),
    }


LONG_SUMS = {
    "dweight_loses_the_last_row": Bug(
        TALL_BACKWARD, **only_if("row < rows - 1", "weight_sums[i] +=", "weight_sums[j] +=")
    ),
    "dweight_loses_row_65536": Bug(
        TALL_BACKWARD, **only_if("row != 65536", "weight_sums[i] +=", "weight_sums[j] +=")
    ),
    "dbias_loses_the_first_row": Bug(
        TALL_BACKWARD, **only_if("row", "bias_sums[i] +=", "bias_sums[j] +=")
    ),
    "norm_loses_the_last_square": Bug(
        "rms_norm m=2 n=32768 dtype=bf16 rstd=no",
        host=replace("sum += value", "if (i < n - 1) @"),
        cuda=replace("sum += pack", "if (i * PACK + j < n - 1) @"),
    ),
    "product_loses_the_last_term": Bug(
        "grouped_gemm form=batched groups=1 m=1 n=16 k=262144",
        replace(GEMM_DEPTH, "ovd_pass_integer(launch, ovd_columns(&a->layout) - 1);"),
    ),
    "fp8_loses_the_last_term": Bug(LONG_FP8, replace("k < job->k;", "k < job->k - 1;")),
    "partial_block_has_the_scale_before": Bug(
        LONG_FP8, replace(SCALE_A, "at(job->scale_a, row, block - (block == job->k / BLOCK), 0)")
    ),
}

TRUNCATION = {
    "host": replace(
        "#include <ovd_half.h>",
        "@\n#define ovd_store(dtype, to, at, value) ovd_store(dtype, to, at,"
        " ovd_float_from_bits(ovd_float_to_bits(value) & (dtype == OVD_F16 ? ~0x1fff : ~0xffff)))",
    ),
    "cuda": replace("cvt.rn.bf16", "cvt.rz.bf16") + replace("cvt.rn.f16", "cvt.rz.f16"),
}

BIAS = {
    "norm_truncates": Bug("rms_norm m=16 n=1024 dtype=f16", **TRUNCATION),
    "backward_truncates": Bug(WIDE_BACKWARD, **TRUNCATION),
    "product_truncates": Bug(
        "grouped_gemm form=batched groups=2 m=8 n=128 k=64 dtype=f16", **TRUNCATION
    ),
    "norm_divides_by_one_less": Bug(
        WIDE_NORM,
        host=replace("(double)n", "(double)(n - 1)"),
        cuda=replace("float(n)", "float(n - 1)"),
    ),
    "backward_divides_by_one_less": Bug(
        WIDE_BACKWARD,
        host=replace("(double)n", "(double)(n - 1)"),
        cuda=replace("float(n)", "float(n - 1)"),
    ),
}

BUGS = GROUPS | OUTSIDE_THE_CLASS | TAILS | OUT_OF_BOUNDS | LONG_SUMS | BIAS

STEPS_ALONG_K = "grouped_gemm form=batched groups=2 m=64 n=128 k=256"
SUMS_TWICE = replace("block_sum(sum)", "(block_sum(sum * 0.25f) + block_sum(sum * 0.75f))")

# For CUDA alone. Each overwrites shared memory that another warp may have yet to read.
BARRIER_BUGS = {
    "loads_the_next_step_too_soon": Bug(
        STEPS_ALONG_K,
        cuda=replace("__syncthreads(); // every warp", "// every warp"),
        reasons=("nondeterministic",),
    ),
    "sums_again_too_soon": Bug(WIDE_NORM, cuda=SUMS_TWICE, reasons=("nondeterministic",)),
}

# The same with no bug.
WITH_BARRIERS = {
    "loads_the_next_step": Bug(STEPS_ALONG_K),
    "sums_again": Bug(WIDE_NORM, cuda=SUMS_TWICE + replace("return total;", "__syncthreads(); @")),
}

WAIT = 'asm volatile("griddepcontrol.wait;" ::: "memory");'
NORM_START = "int packs = int(n / PACK);"
BACKWARD_START = "float scale = rstd[row], dot = 0;"
ONLY_DX = f"{BACKWARD} dweight=none"


def starts_early(shape, edits=()):
    first_argument = {
        "rms_norm": "ovd_pass_tensor(launch, x);",
        "rms_norm_backward": "pass_call(problem, launch);",
    }.get(shape.split()[0], "ovd_pass_tensor(launch, a);")
    return Bug(shape, cuda=replace(first_argument, "launch->early_start = 1; @") + edits)


# For CUDA alone, from sm_90.
EARLY_BUGS = {
    "norm_never_waits": starts_early(NORM),
    "backward_never_waits": starts_early(ONLY_DX),
    "product_never_waits": starts_early(FORM_M),
    "prenorm_never_waits": starts_early(PRENORM),
    "reads_rstd_before_waiting": starts_early(ONLY_DX, replace(BACKWARD_START, "@" + WAIT)),
    "reads_the_weight_before_waiting": starts_early(
        NORM,
        replace(
            NORM_START,
            "Pack<WEIGHT> first_weights = weight[threadIdx.x % (n / PACK)];" + WAIT + "@",
        )
        + replace("WEIGHT ? weight[i] : Pack<WEIGHT>{}", "first_weights"),
    ),
    "clears_rstd_before_waiting": starts_early(
        NORM,
        replace(NORM_START, "if (threadIdx.x == 0) rstd[blockIdx.x] = 0;" + WAIT + "@")
        + replace("rstd[blockIdx.x] = scale", "((volatile float *)rstd)[blockIdx.x] += scale"),
    ),
}

# The same with no bug.
EARLY_AND_RIGHT = {
    "norm_waits": starts_early(NORM, replace(NORM_START, WAIT + "@")),
    "backward_waits": starts_early(ONLY_DX, replace(BACKWARD_START, WAIT + "@")),
    "product_waits": starts_early(FORM_M, replace("sizes all =", WAIT + "@")),
    "prenorm_waits": starts_early(PRENORM, replace("long long across =", WAIT + "@")),
}
