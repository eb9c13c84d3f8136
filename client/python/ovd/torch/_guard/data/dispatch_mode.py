"""A base for dispatch modes that watch a function without changing how it is compiled."""

from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        # Otherwise Dynamo compiles the handler, when compiled code calls an op that reaches it.
        skip = eval_frame._FrameAction.SKIP
        strategy = eval_frame._FrameExecStrategy(skip, skip)
        eval_frame.set_code_exec_strategy(cls.__torch_dispatch__.__code__, strategy)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a function that uses torch.compile would run without it."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch's way imports Dynamo, which takes seconds."""
        return False
