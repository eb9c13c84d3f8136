"""Why a module must run its own code, and how a probe stops that code."""

CAPTURED = "its first such call was in a CUDA graph's capture"
ROUNDING = "it rounds where ovd does not, with these dtypes"
WEIGHT_DTYPE = "its weight has a dtype that ovd lacks"
WRITES = "it changes its input or its state in place"
NO_FORMULA = "its maths match no formula that ovd has"
OTHER_DIMENSIONS = "it does not normalise the last dimension alone"


class Refusal(BaseException):
    """
    Its message says why the module must run its own code. It is not an Exception, so that a
    fallback in that code does not catch it.
    """
