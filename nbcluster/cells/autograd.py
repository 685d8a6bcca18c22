"""A tensor that was computed in another process: it looks the same, and says why gradients stop at it."""

import sys
from functools import cache
from typing import Any

_WARNING = (
    "nbcluster: backward() has reached a tensor that a cell computed in another process. Its autograd graph "
    "stayed there, so what it was computed from gets no gradient. Compute it in the cell that calls "
    "backward(), run both cells with the same --workspace, or use .detach() if that is what you mean."
)


@cache
def _stub(name: str) -> Any:
    import torch

    def backward(context: Any, gradient: Any) -> tuple[None, None]:
        if not getattr(context, "has_warned", False):
            context.has_warned = True
            print(_WARNING, file=sys.stderr)
        return None, None

    methods = {
        "forward": staticmethod(lambda context, leaf, held: held[0]),
        "backward": staticmethod(backward),
    }
    function: Any = type("WithoutGraph", (torch.autograd.Function,), methods)
    function._backward_cls.__name__ = name  # A tensor's repr shows it.
    return function


def _without_graph(data: Any, name: str) -> Any:
    import torch

    with torch.inference_mode(False), torch.enable_grad():
        return _stub(name).apply(torch.empty(0, requires_grad=True), [data.detach()])


def _make(make: Any, arguments: tuple[Any, ...], name: str) -> Any:
    return _without_graph(make(*arguments), name)


def with_stub(tensor: Any, reduced: Any) -> Any:
    """`reduced` would load it as a leaf."""
    if reduced is NotImplemented or (step := tensor.grad_fn) is None:
        return reduced
    make, arguments, *rest = reduced
    return _make, (make, arguments, type(step).__name__), *rest
