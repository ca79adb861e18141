"""Making a function of tensors an operator that torch can differentiate, compile and transform.

A call pays only for what watches it:

- If nothing does, it goes straight to the function.
- Plain autograd takes an `autograd.Function` of the old style, which is the cheapest.
- `torch.func` and forward-mode autograd need one with `setup_context`, whose every call binds its
  signature afresh.
- `torch.compile`, `torch.export`, dispatch modes and tensor subclasses take a `torch.library`
  operator. Its gradient would fail under `torch.func.grad`, and be silently zero under `jvp`.
"""

import contextvars
import functools
import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from jitsparse._compat.torch_private import (
    are_transforms_active,
    count_dispatch_modes,
    is_forward_ad_active,
    is_jit_tracing,
)
from jitsparse._runtime.interop import is_wrapper, uncompiled

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("jitsparse", "DEF")
_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter, type(None)])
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


def is_watched() -> bool:
    """Tell whether anything but plain autograd follows the calls that are made now."""
    return bool(
        is_compiling()
        or are_transforms_active()
        or is_forward_ad_active()
        or count_dispatch_modes()
        or is_jit_tracing()
    )


def operator(
    fake: Callable[[Call], Any],
    gradients: Mapping[str, Gradient] | None = None,
    batching: Batching | None = None,
    *,
    capturable: bool = True,
    check: Callable[[Call], None] | None = None,
) -> Callable[[F], F]:
    """Register a function as `torch.ops.jitsparse.<its name>`. It is called by position only.

    `fake` returns empty results of the right shapes. The first result must be linear in each of the
    arguments that `gradients` names, and the others must not depend on them. A gradient sees those
    arguments as None, unless it belongs to another of them. An operator that waits for the GPU, or
    keeps memory there, is not `capturable` in a CUDA graph.

    The function trusts its callers in this package. When torch calls it, as from an exported
    program that may be given anything, `check` sees the arguments first.
    """

    def register(function: F) -> F:
        return cast(
            F, _Operator(function, fake, gradients or {}, batching, capturable, check).entry
        )

    return register


class _Operator:
    def __init__(
        self,
        function: Callable,
        fake: Callable[[Call], Any],
        gradients: Mapping[str, Gradient],
        batching: Batching | None,
        capturable: bool,
        check: Callable[[Call], None] | None,
    ) -> None:
        parameters = inspect.signature(function).parameters
        self.function, self.fake, self.check = function, fake, check
        self.gradients, self.batching = gradients, batching
        self.names = list(parameters)
        #: The positions of the differentiable arguments, and of all that are tensors.
        self.linear = [self.names.index(name) for name in gradients]
        self.tensors = [
            position
            for position, parameter in enumerate(parameters.values())
            if parameter.annotation in (Tensor, Tensor | None)
        ]
        self.op = self.register(capturable)
        backward = uncompiled(self.backward)  # as when a compiled function calls `backward()`
        self.plain_autograd = self.autograd_function(forward=self.forward, backward=backward)
        self.transformable = self.autograd_function(
            forward=lambda *args: _detached(self.run(args)),
            setup_context=self.save_for_both_modes,
            backward=backward,
            jvp=self.jvp,
            vmap=self.vmap,
        )
        self.entry = self.make_entry()

    def register(self, capturable: bool) -> Callable:
        """Define the `torch.library` operator, and return it."""
        name = self.function.__name__
        schema = torch.library.infer_schema(self.function, mutates_args=())
        _LIBRARY.define(name + schema, tags=() if capturable else (torch.Tag.cudagraph_unsafe,))
        _LIBRARY.impl(name, uncompiled(self.dispatched), "CompositeExplicitAutograd")
        op = getattr(torch.ops.jitsparse, name).default
        torch.library.register_fake(op, lambda *args: self.fake(self.bind(args)), lib=_LIBRARY)
        torch.library.register_vmap(op, self.vmap, lib=_LIBRARY)
        if self.gradients:
            torch.library.register_autograd(
                op, self.backward, setup_context=self.save, lib=_LIBRARY
            )
        return op

    def autograd_function(self, **methods: Callable) -> Any:
        namespace = {name: staticmethod(method) for name, method in methods.items()}
        return type(self.function.__name__, (torch.autograd.Function,), namespace)

    def make_entry(self) -> Callable:
        """Return the function that the package calls. Dynamo traces it."""
        function, op, tensors, linear = self.function, self.op, self.tensors, self.linear
        with_autograd, transformed = self.plain_autograd.apply, uncompiled(self.transformed)

        @functools.wraps(function)
        def entry(*args: Any) -> Any:
            if is_watched():
                if is_compiling() and not are_transforms_active():
                    return op(*args)
                return transformed(args)
            for position in tensors:
                if type(args[position]) not in _PLAIN_TYPES:
                    return transformed(args)
            for position in linear:
                if args[position].requires_grad and torch.is_grad_enabled():
                    return with_autograd(*args)
            return function(*args)

        return entry

    def bind(self, args: Any) -> Call:
        call = Call()
        vars(call).update(zip(self.names, args, strict=True), operator=self.entry)
        return call

    def dispatched(self, *args: Any) -> Any:
        if self.check is not None:
            self.check(self.bind(args))
        token = _dispatched.set(True)
        try:
            return self.function(*args)
        finally:
            _dispatched.reset(token)

    def transformed(self, args: tuple) -> Any:
        """Make an eager call that `torch.func`, a dispatch mode or a tensor subclass follows."""
        if any(is_tracked(args[position]) for position in self.linear):
            return self.transformable.apply(*args)
        return self.run(args)

    def run(self, args: tuple) -> Any:
        """Call the function, through torch's dispatcher if that has wrappers or modes to serve."""
        has_modes = count_dispatch_modes() or are_transforms_active() or is_jit_tracing()
        has_subclass = any(type(args[position]) not in _PLAIN_TYPES for position in self.tensors)
        return self.op(*args) if has_modes or has_subclass else self.function(*args)

    def forward(self, ctx: Any, *args: Any) -> Any:
        result = _detached(self.function(*args))
        self.save(ctx, args, result)
        return result

    def save(self, ctx: Any, inputs: tuple, output: Any) -> None:
        """Keep the arguments, but of the linear ones only those that another's gradient needs."""
        needed = [position for position in self.linear if ctx.needs_input_grad[position]]
        unused = needed[0] if len(needed) == 1 else None
        ctx.kept = [position for position in self.tensors if position != unused]
        ctx.arguments = list(inputs)
        for position in self.tensors:
            ctx.arguments[position] = None
        ctx.save_for_backward(*[inputs[position] for position in ctx.kept])
        ctx.set_materialize_grads(False)

    def save_for_both_modes(self, ctx: Any, inputs: tuple, output: Any) -> None:
        self.save(ctx, inputs, output)
        ctx.structures = 0 if isinstance(output, Tensor) else len(output) - 1
        ctx.save_for_forward(*[inputs[position] for position in self.tensors])

    def restore(self, ctx: Any, positions: list[int]) -> Call:
        arguments = ctx.arguments.copy()
        for position, tensor in zip(positions, ctx.saved_tensors, strict=True):
            arguments[position] = tensor
        return self.bind(arguments)

    def backward(self, ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        call = self.restore(ctx, ctx.kept)
        grads: list[Tensor | None] = [None] * len(self.names)
        for position, gradient in zip(self.linear, self.gradients.values(), strict=True):
            if grad is not None and ctx.needs_input_grad[position]:
                grads[position] = gradient(call, grad)
        return tuple(grads)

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
            if isinstance(found, Tensor):
                return found[:0], places
            pairs = zip(found, places, strict=True)
            return tuple(x if at is None else x[:0] for x, at in pairs), places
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


def _detached(result: Any) -> Any:
    """Return an operator's result so that it is no view, which autograd would not let change."""
    return result.detach() if isinstance(result, Tensor) else (result[0].detach(), *result[1:])


def first(result: Any) -> Tensor:
    """Return the only result of an operator, or the first of several."""
    return result if isinstance(result, Tensor) else result[0]


def dynamic_size(least: int = 0) -> Any:
    """Return, within `fake`, a size that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size(min=least)


def is_certain(condition: Any) -> bool:
    """Tell whether a comparison of sizes holds, and not only for some data of a compiled graph."""
    if not is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)
