"""Compares the parameters of a kernel with its reference's, as far as Python can see them."""

import inspect
from inspect import Parameter, Signature

from ovd.torch._guard.records import Args, Function, GuardError, Kwargs, Pair

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def _signature(function: Function, follow_wrapped: bool = False) -> Signature | None:
    """A decorator may supply arguments, so only the outermost signature shows what is accepted."""
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):
        return None


def positional_names(kernel: Function, reference: Function) -> tuple[str, ...]:
    """The kernel's, unless the reference's go further, as they do beside `Function.apply`."""
    found = [
        tuple(name for name, each in signature.parameters.items() if each.kind in _POSITIONAL)
        for function in (kernel, reference)
        if (signature := _signature(function, follow_wrapped=True))
    ]
    return max(found, key=len, default=())


def keyword_names(kernel: Function, reference: Function) -> tuple[str, ...]:
    """The keyword-only parameters of either."""
    return tuple(
        name
        for function in (kernel, reference)
        if (signature := _signature(function, follow_wrapped=True))
        for name, each in signature.parameters.items()
        if each.kind == Parameter.KEYWORD_ONLY
    )


def _accepts_least_call(signature: Signature, other: Signature) -> bool:
    """Whether `signature` has room for the arguments that `other` requires."""
    required = [
        each
        for each in other.parameters.values()
        if each.default is Parameter.empty and each.kind not in _VARIADIC
    ]
    positional = [each for each in required if each.kind in _POSITIONAL]
    for count in range(len(positional), -1, -1):
        keywords = {each.name: None for each in required if each not in positional[:count]}
        try:
            signature.bind_partial(*[None] * count, **keywords)
        except TypeError:
            continue
        return True
    return False


def check_pair(pair: Pair) -> None:
    """Raises GuardError if no call could suit both."""
    kernel, reference = _signature(pair.kernel), _signature(pair.reference)
    if kernel and reference:
        if _accepts_least_call(kernel, reference) and _accepts_least_call(reference, kernel):
            return
        raise GuardError(
            f"ovd: {pair.name}: the reference has the signature {reference}, and the kernel has "
            f"{kernel}: they must take the same arguments"
        )


def check_call(pair: Pair, args: Args, kwargs: Kwargs) -> None:
    """Raises TypeError if either cannot take the call."""
    for role, function in (("kernel", pair.kernel), ("reference", pair.reference)):
        if signature := _signature(function):
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(
                    f"ovd: {pair.name}: the {role} has the signature {signature}: {error}"
                ) from None
