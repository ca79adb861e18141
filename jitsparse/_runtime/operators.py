"""Making a function of tensors an operator that torch can compile, export and transform.

torch needs two registrations for that. `torch.compile` and `torch.export` take a `torch.library`
operator, but its gradient fails under `torch.func.grad` and is silently zero under `jvp`. Those
take an `autograd.Function`, which Dynamo refuses. Each costs tens of microseconds, so a call that
nothing is watching goes straight to the function.
"""

import contextvars
import functools
import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from jitsparse._runtime.interop import is_wrapper, uncompiled
from jitsparse._runtime.torch_internals import (
    are_transforms_active,
    count_dispatch_modes,
    is_forward_ad_active,
    pytree,
)

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("jitsparse", "DEF")
_PLAIN = (Tensor, torch.nn.Parameter, type(None))
_dispatched = contextvars.ContextVar("dispatched", default=False)


class Call(SimpleNamespace):
    """The arguments of one call of an operator, by name."""

    def again(self, **changes: Any) -> Any:
        """Call the operator with some arguments changed."""
        arguments = vars(self) | changes
        return arguments.pop("operator")(*arguments.values())


#: Returns the gradient of one argument, given that of the result.
Gradient = Callable[[Call, Tensor], Tensor]
#: Takes a call whose named tensors have a batch dimension first. Returns the result and the place
#: of that dimension in it, or None to have the operator called for each element of the batch.
Batching = Callable[[Call, set[str]], tuple[Any, Any] | None]


def is_tracked(tensor: Tensor) -> bool:
    """Tell whether autograd or `torch.func` may be following `tensor`."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or is_transformed()


def is_transformed() -> bool:
    """Tell whether `torch.func` or forward-mode autograd is at work."""
    return are_transforms_active() or is_forward_ad_active()


def is_plain(tensor: Tensor) -> bool:
    """Tell whether `tensor` is nothing but its memory: neither tracked nor a wrapper."""
    return not (is_tracked(tensor) or is_wrapper(tensor))


def is_dispatched() -> bool:
    """Tell whether the running operator was called by torch, as from a compiled graph."""
    return _dispatched.get()


def operator(
    fake: Callable[[Call], Any],
    gradients: Mapping[str, Gradient] | None = None,
    batching: Batching | None = None,
    capturable: bool = True,
) -> Callable[[F], F]:
    """Register a function as `torch.ops.jitsparse.<its name>`. It is called by position only.

    `fake` returns empty results of the right shapes. The first result must be linear in each of the
    arguments that `gradients` names, and the others must not depend on them. A gradient sees those
    arguments as None, unless it belongs to another of them. An operator that waits for the GPU, or
    keeps memory there, is not `capturable` in a CUDA graph.
    """

    def register(function: F) -> F:
        return cast(F, _Operator(function, fake, gradients or {}, batching, capturable).entry)

    return register


class _Operator:
    def __init__(
        self,
        function: Callable,
        fake: Callable[[Call], Any],
        gradients: Mapping[str, Gradient],
        batching: Batching | None,
        capturable: bool,
    ) -> None:
        parameters, name = inspect.signature(function).parameters, function.__name__
        self.names, self.gradients, self.batching = list(parameters), gradients, batching
        self.linear = [self.names.index(name) for name in gradients]
        kinds = (parameter.annotation for parameter in parameters.values())
        self.tensors = [i for i, kind in enumerate(kinds) if kind in (Tensor, Tensor | None)]
        self.function = function

        tags = () if capturable else (torch.Tag.cudagraph_unsafe,)
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()), tags=tags)
        _LIBRARY.impl(name, uncompiled(self.dispatched), "CompositeExplicitAutograd")
        self.op = op = getattr(torch.ops.jitsparse, name).default
        torch.library.register_fake(op, lambda *args: fake(self.bind(args)), lib=_LIBRARY)
        torch.library.register_vmap(op, self.vmap, lib=_LIBRARY)
        if gradients:
            torch.library.register_autograd(
                op, self.backward, setup_context=self.save, lib=_LIBRARY
            )
        methods: dict[str, Callable] = {
            "forward": lambda *args: self.forward(args),
            "setup_context": self.save,
            "backward": uncompiled(self.backward),  # as when a compiled function calls `backward()`
            "jvp": self.jvp,
            "vmap": self.vmap,
        }
        namespace = {key: staticmethod(method) for key, method in methods.items()}
        self.autograd: Any = type(name, (torch.autograd.Function,), namespace)
        eagerly = uncompiled(self.eagerly)

        @functools.wraps(function)
        def entry(*args: Any) -> Any:
            if torch.compiler.is_compiling() and not are_transforms_active():
                return op(*args)
            return eagerly(args)

        self.entry = entry

    def bind(self, args: Any) -> Call:
        return Call(**dict(zip(self.names, args, strict=True)), operator=self.entry)

    def dispatched(self, *args: Any) -> Any:
        token = _dispatched.set(True)
        try:
            return self.function(*args)
        finally:
            _dispatched.reset(token)

    def eagerly(self, args: tuple) -> Any:
        for i in self.linear:
            if is_tracked(args[i]):
                return self.autograd.apply(*args)
        return self.run(args)

    def run(self, args: tuple) -> Any:
        """Call the function, through torch's dispatcher if that has wrappers or modes to serve."""
        if count_dispatch_modes() or are_transforms_active() or torch.jit.is_tracing():
            return self.op(*args)
        for i in self.tensors:
            if type(args[i]) not in _PLAIN:
                return self.op(*args)
        return self.function(*args)

    def forward(self, args: tuple) -> Any:
        result = self.run(args)  # a view would forbid the caller to change it in place
        return result.detach() if isinstance(result, Tensor) else (result[0].detach(), *result[1:])

    def save(self, ctx: Any, inputs: tuple, output: Any) -> None:
        """Keep the arguments, but of the linear ones only those that another's gradient needs."""
        needed = [i for i in self.linear if ctx.needs_input_grad[i]]
        idle = [i for i in self.linear if not set(needed) - {i}]
        ctx.arguments = [None if i in self.tensors else arg for i, arg in enumerate(inputs)]
        ctx.structures = 0 if isinstance(output, Tensor) else len(output) - 1
        ctx.kept = [i for i in self.tensors if i not in idle]
        ctx.save_for_backward(*(inputs[i] for i in ctx.kept))
        ctx.save_for_forward(*(inputs[i] for i in self.tensors))
        ctx.set_materialize_grads(False)

    def restore(self, ctx: Any, positions: list[int]) -> Call:
        saved = dict(zip(positions, ctx.saved_tensors, strict=True))
        return self.bind([saved.get(i, argument) for i, argument in enumerate(ctx.arguments)])

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        call, grad = self.restore(ctx, ctx.kept), grads[0]
        return tuple(
            self.gradients[name](call, grad)
            if needed and grad is not None and name in self.gradients
            else None
            for name, needed in zip(self.names, ctx.needs_input_grad, strict=True)
        )

    def jvp(self, ctx: Any, *tangents: Any) -> Any:
        call = self.restore(ctx, self.tensors)
        moving = {self.names[i]: tangents[i] for i in self.linear if tangents[i] is not None}
        terms = [first(call.again(**{name: tangent})) for name, tangent in moving.items()]
        total = functools.reduce(torch.add, terms)
        return (total, *[None] * ctx.structures) if ctx.structures else total

    def vmap(self, info: Any, in_dims: tuple, *args: Any) -> tuple[Any, Any]:
        dims = {i: in_dims[i] for i in self.tensors if in_dims[i] is not None}
        moved = [a.movedim(dims[i], 0) if i in dims else a for i, a in enumerate(args)]
        call = self.bind(moved)
        batched = {self.names[i] for i in dims}
        if self.batching is not None and (answer := self.batching(call, batched)) is not None:
            return answer
        if not info.batch_size:  # the shapes of the results come from one item of zeros
            one = [a.new_zeros(1, *a.shape[1:]) if i in dims else a for i, a in enumerate(moved)]
            first_dims = tuple(0 if i in dims else None for i in range(len(args)))
            found, places = self.vmap(SimpleNamespace(batch_size=1), first_dims, *one)
            return pytree.tree_map(lambda x, at: x if at is None else x[:0], found, places), places
        results = [
            call.again(**{name: getattr(call, name)[i] for name in batched})
            for i in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        values, *structure = zip(*results, strict=True)
        if batched <= set(self.gradients):  # all share one structure
            return (torch.stack(values), *results[0][1:]), (0, *[None] * len(structure))
        return tuple(map(torch.stack, (values, *structure))), (0,) * len(results[0])


def first(result: Any) -> Tensor:
    """Return the only result of an operator, or the first of several."""
    return result if isinstance(result, Tensor) else result[0]


def dynamic_size(least: int = 0) -> Any:
    """Return, within `fake`, a size that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size(min=least)


def is_certain(condition: Any) -> bool:
    """Tell whether a comparison of sizes holds, and not only for some data of a compiled graph."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)
