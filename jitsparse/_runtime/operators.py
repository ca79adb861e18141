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
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from jitsparse._compat.torch_private import (
    are_transforms_active,
    count_dispatch_modes,
    is_jit_tracing,
)
from jitsparse._runtime.backends import CPU, NUMBA, backend_of
from jitsparse._runtime.tracing import is_tracked, is_watched, uncompiled

F = TypeVar("F", bound=Callable[..., Any])

#: What autograd hands to `forward` and `backward`. It takes any attribute.
Context = Any
#: What an operator returns: a tensor, or several of which only the first has a gradient.
Result = Any

_LIBRARY = torch.library.Library("jitsparse", "DEF")
_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter, type(None)])
_dispatched = contextvars.ContextVar("dispatched", default=False)


class Call(SimpleNamespace):
    """The arguments of one call of an operator, by name."""

    def again(self, **changes: object) -> Result:
        """Call the operator with some arguments changed."""
        arguments = vars(self) | changes
        function: Any = arguments.pop("operator")
        return function(*arguments.values())


#: Returns the gradient of one argument, given that of the result.
Gradient = Callable[[Call, Tensor], Tensor]
#: Takes a call whose named tensors have a batch dimension first. Returns the result and the place
#: of that dimension in it, or None to have the operator called for each element of the batch.
Batching = Callable[[Call, set[str]], tuple[Result, int] | None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class operator:
    """Register a function as `torch.ops.jitsparse.<its name>`. It is called by position only.

    Exported programs hold that name, and the names of the parameters, so neither may change.

    Attributes
    ----------
    fake
        Returns empty results of the right shapes and types.
    gradients
        By name, the arguments in which the first result is linear. The other results must not
        depend on them. A gradient sees its own argument as None, unless another one needs it.
    batching
        A quicker way for `vmap` than a loop.
    capturable
        False if it waits for the GPU or keeps memory there, which a CUDA graph cannot record.
    check
        The function trusts its callers in this package. When torch calls it, as from an exported
        program that may be given anything, this sees the arguments first.
    name
        The operator's name, where that is not the function's.
    """

    fake: Callable[[Call], Result]
    gradients: Mapping[str, Gradient] = dataclasses.field(default_factory=dict)
    batching: Batching | None = None
    capturable: bool = True
    check: Callable[[Call], None] | None = None
    name: str | None = None

    def __call__(self, function: F) -> F:
        return cast(F, _Operator(function, self).entry)


def is_dispatched() -> bool:
    """Tell whether the running operator was called by torch, as from a compiled graph."""
    return _dispatched.get()


def can_skip_operator(*tensors: Tensor) -> bool:
    """Tell whether Numba serves some tensors, and nothing would notice a direct call of it."""
    if is_watched() or backend_of(CPU) is not NUMBA:
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or not tensor.is_cpu:
            return False
        if tensor.requires_grad and torch.is_grad_enabled():
            return False
    return True


def first_result(result: Result) -> Tensor:
    """Return the only result of an operator, or the first of several."""
    return result if isinstance(result, Tensor) else result[0]


def dynamic_size(least: int = 0) -> int:
    """Return, within `fake`, a size that depends on the data."""
    return cast(int, torch.library.get_ctx().new_dynamic_size(min=least))


class _Operator:
    """One function, with the four ways to call it. `entry` chooses among them."""

    def __init__(self, function: Callable, rules: operator) -> None:
        self.function = function
        self.rules = rules
        parameters = inspect.signature(function).parameters
        self.names = list(parameters)
        self.defaults = tuple(parameter.default for parameter in parameters.values())
        self.linear_positions = [self.names.index(name) for name in rules.gradients]
        self.tensor_positions = [
            position
            for position, parameter in enumerate(parameters.values())
            if parameter.annotation in (Tensor, Tensor | None)
        ]

        self.op = self.register()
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

    def register(self) -> Callable:
        """Define the `torch.library` operator, and return it."""
        name = self.rules.name or self.function.__name__
        schema = torch.library.infer_schema(self.function, mutates_args=())
        tags = () if self.rules.capturable else (torch.Tag.cudagraph_unsafe,)
        _LIBRARY.define(name + schema, tags=tags)
        _LIBRARY.impl(name, uncompiled(self.dispatched), "CompositeExplicitAutograd")
        op = getattr(torch.ops.jitsparse, name).default

        def fake(*args: object) -> Result:
            return self.rules.fake(self.bind(self.with_defaults(args)))

        torch.library.register_fake(op, fake, lib=_LIBRARY)
        torch.library.register_vmap(op, self.vmap, lib=_LIBRARY)
        if self.rules.gradients:
            torch.library.register_autograd(
                op, self.backward, setup_context=self.save, lib=_LIBRARY
            )
        return op

    def autograd_function(self, **methods: Callable) -> Callable:
        """Return the `apply` of a new `autograd.Function` that has these methods."""
        namespace = {name: staticmethod(method) for name, method in methods.items()}
        subclass = type(self.function.__name__, (torch.autograd.Function,), namespace)
        return cast(type[torch.autograd.Function], subclass).apply

    def make_entry(self) -> Callable:
        """Return the function that the package calls. Dynamo traces it."""
        function, op = self.function, self.op
        tensor_positions, linear_positions = self.tensor_positions, self.linear_positions
        with_autograd = self.plain_autograd
        transformed = uncompiled(self.transformed)

        @functools.wraps(function)
        def entry(*args: Any) -> Result:
            if is_watched():
                if is_compiling() and not are_transforms_active():
                    return op(*args)
                return transformed(args)
            for position in tensor_positions:
                if type(args[position]) not in _PLAIN_TYPES:
                    return transformed(args)
            for position in linear_positions:
                if args[position].requires_grad and torch.is_grad_enabled():
                    return with_autograd(*args)
            return function(*args)

        return entry

    def with_defaults(self, args: tuple) -> tuple:
        """Put back the last arguments, which torch's dispatcher drops if they are the defaults."""
        return args + self.defaults[len(args) :]

    def bind(self, args: Sequence) -> Call:
        call = Call()
        vars(call).update(zip(self.names, args, strict=True), operator=self.entry)
        return call

    def dispatched(self, *args: object) -> Result:
        """Serve a call that comes from torch's dispatcher."""
        if self.rules.check is not None:
            self.rules.check(self.bind(self.with_defaults(args)))
        token = _dispatched.set(True)
        try:
            return self.function(*args)
        finally:
            _dispatched.reset(token)

    def transformed(self, args: tuple) -> Result:
        """Make an eager call that `torch.func`, a dispatch mode or a tensor subclass follows."""
        if any(is_tracked(args[position]) for position in self.linear_positions):
            return self.transformable(*args)
        return self.run(args)

    def run(self, args: tuple) -> Result:
        """Call the function, through torch's dispatcher if that has wrappers or modes to serve."""
        has_modes = count_dispatch_modes() or are_transforms_active() or is_jit_tracing()
        has_subclass = any(type(args[i]) not in _PLAIN_TYPES for i in self.tensor_positions)
        return self.op(*args) if has_modes or has_subclass else self.function(*args)

    # Autograd

    def forward(self, ctx: Context, *args: object) -> Result:
        result = _detached(self.function(*args))
        self.save(ctx, args, result)
        return result

    def save(self, ctx: Context, inputs: tuple, output: Result) -> None:
        """Keep the arguments, but of the linear ones only those that another's gradient needs."""
        wanted = [i for i in self.linear_positions if ctx.needs_input_grad[i]]
        unneeded = wanted[0] if len(wanted) == 1 else None
        ctx.saved_positions = [i for i in self.tensor_positions if i != unneeded]
        ctx.other_arguments = list(inputs)
        for position in self.tensor_positions:
            ctx.other_arguments[position] = None
        ctx.save_for_backward(*[inputs[i] for i in ctx.saved_positions])
        ctx.set_materialize_grads(False)

    def save_for_both_modes(self, ctx: Context, inputs: tuple, output: Result) -> None:
        self.save(ctx, inputs, output)
        ctx.n_other_results = 0 if isinstance(output, Tensor) else len(output) - 1
        ctx.save_for_forward(*[inputs[i] for i in self.tensor_positions])

    def restore(self, ctx: Context, saved_positions: list[int]) -> Call:
        arguments = ctx.other_arguments.copy()
        for position, tensor in zip(saved_positions, ctx.saved_tensors, strict=True):
            arguments[position] = tensor
        return self.bind(arguments)

    def backward(self, ctx: Context, grad: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        call = self.restore(ctx, ctx.saved_positions)
        grads: list[Tensor | None] = [None] * len(self.names)
        for position in self.linear_positions:
            if grad is not None and ctx.needs_input_grad[position]:
                gradient = self.rules.gradients[self.names[position]]
                grads[position] = gradient(call, grad)
        return tuple(grads)

    def jvp(self, ctx: Context, *tangents: Tensor | None) -> Result:
        """Add up the results for each linear argument's tangent in that argument's place."""
        call = self.restore(ctx, self.tensor_positions)
        terms = []
        for position in self.linear_positions:
            if tangents[position] is not None:
                result = call.again(**{self.names[position]: tangents[position]})
                terms.append(first_result(result))
        total = functools.reduce(torch.add, terms)
        return (total, *[None] * ctx.n_other_results) if ctx.n_other_results else total

    # Batching. Each method returns results, and the place of the batch dimension in each.

    def vmap(self, info: Any, in_dims: tuple, *args: Any) -> tuple[Result, Any]:
        arguments = list(self.with_defaults(args))
        batched = set()
        for position, dim in enumerate(in_dims):
            if position in self.tensor_positions and dim is not None:
                arguments[position] = args[position].movedim(dim, 0)
                batched.add(self.names[position])
        call = self.bind(arguments)
        if self.rules.batching is not None:
            answer = self.rules.batching(call, batched)
            if answer is not None:
                return answer
        if info.batch_size == 0:
            return self.map_over_nothing(call, batched)
        return self.map_by_loop(call, batched, info.batch_size)

    def map_by_loop(self, call: Call, batched: set[str], size: int) -> tuple[Result, Any]:
        results = []
        for i in range(size):
            results.append(call.again(**{name: getattr(call, name)[i] for name in batched}))
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        values, *others = zip(*results, strict=True)
        if batched <= set(self.rules.gradients):  # then all elements have the same other results
            return (torch.stack(values), *results[0][1:]), (0, *[None] * len(others))
        stacked = tuple(torch.stack(tensors) for tensors in (values, *others))
        return stacked, (0,) * len(stacked)

    def map_over_nothing(self, call: Call, batched: set[str]) -> tuple[Result, Any]:
        """Learn the shapes of the results from a batch that holds one element of zeros."""
        for name in batched:
            empty = getattr(call, name)
            setattr(call, name, empty.new_zeros(1, *empty.shape[1:]))
        results, dims = self.map_by_loop(call, batched, 1)
        if isinstance(results, Tensor):
            return results[:0], dims
        pairs = zip(results, dims, strict=True)
        return tuple(result if dim is None else result[:0] for result, dim in pairs), dims


def _detached(result: Result) -> Result:
    """Return an operator's result so that it is no view, which autograd would not let change."""
    if isinstance(result, Tensor):
        return result.detach()
    return (result[0].detach(), *result[1:])
