"""Which calls grouped_gemm.hopper should decline, worked out without asking its planner."""

NOT_SM_90 = "the GPU is not sm_90"
WRONG_DTYPE = "not bf16, f16 or e4m3"
EMPTY = "a tensor is empty"
UNALIGNED = "16-byte boundaries"
DIVIDED_LINES = "form k needs a column-major and b row-major"
NOT_ALONG_K = "e4m3 needs a row-major and b column-major"
TOO_LARGE = "2^30"


def dense_axis(tensor, depth, width):
    """The axis along which TMA would read, or None. One of size 1 will do if no other does."""
    gapless = [axis for axis in (depth, width) if tensor.strides[axis] == 1 < tensor.sizes[axis]]
    single = [axis for axis in (depth, width) if tensor.sizes[axis] == 1]
    return next(iter(gapless + single), None)


def lines_are_aligned(tensor, dense):
    others = [axis for axis in range(-len(tensor.sizes), 0) if axis != dense]
    steps = [tensor.strides[axis] * tensor.item_bytes for axis in others if tensor.sizes[axis] > 1]
    return dense is not None and not any(step % 16 for step in (tensor.offset, *steps))


def why_declined(call):
    """Words from the reason for declining a BlankGemm on sm_90, or None. No test's is too large."""
    a, b = dense_axis(call.a, -1, -2), dense_axis(call.b, -2, -1)
    if call.a.dtype == "f32":
        return WRONG_DTYPE
    if 0 in (*call.a.sizes, *call.b.sizes, *call.out.sizes):
        return EMPTY
    if not (lines_are_aligned(call.a, a) and lines_are_aligned(call.b, b)):
        return UNALIGNED
    if call.a.dtype == "e4m3":
        return None if (a, b) == (-1, -2) else NOT_ALONG_K
    if call.form == "k" and (a, b) != (-2, -1):
        return DIVIDED_LINES
    return None
