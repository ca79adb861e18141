"""Functions that only compiled code calls, compiled as cheaply as Numba allows.

Numba optimises every function and emits its machine code, and then does both again for each caller
that it is linked into. A helper is never called from Python, so its own machine code would go
unused. Here it stays LLVM IR until a kernel takes it in.

This sets Numba's private option `_nrt`, and overrides private methods of its code library. If a
later Numba renames those methods, they are no longer called, and compiling only takes longer.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite.binding import Linkage, ModuleRef
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

F = TypeVar("F", bound=Callable[..., Any])


def helper(function: F) -> F:
    """Make `function` callable from kernels. It may neither allocate an array nor return one.

    It counts no references to its arrays, so nothing of that is left in the loops that call it.
    """
    return _dispatcher(function, _nrt=False)


def allocating_helper(function: F) -> F:
    """Make a `helper` that may allocate arrays and return them."""
    return _dispatcher(function, _nrt=True)


def summing_helper(function: F) -> F:
    """Make a `helper` whose additions may be reordered, so that its sums run in vectors."""
    return _dispatcher(function, _nrt=False, fastmath={"reassoc", "contract"})


def overload_options(allocates: bool) -> dict[str, Any]:
    """Return the `jit_options` that make a `numba.extending.overload` an inlined helper."""
    return _OPTIONS | {"pipeline_class": _HelperCompiler, "forceinline": True, "_nrt": allocates}


_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def _dispatcher(function: F, **options: Any) -> F:
    options |= _OPTIONS | {"nopython": True}
    dispatcher = _HelperDispatcher(function, targetoptions=options, pipeline_class=_HelperCompiler)
    return cast(F, dispatcher)


class _HelperDispatcher(CPUDispatcher):
    def get_call_template(self, args: tuple, kws: dict) -> Any:
        """Compile once for all constant arguments, and not once for each value."""
        plain_types = tuple(types.unliteral(argument) for argument in args)
        return super().get_call_template(plain_types, kws)


class _HelperCompiler(Compiler):
    def __init__(self, *arguments: Any) -> None:
        typing_context, target_context, _, argument_types, return_type, flags, locals = arguments
        library = _HelperLibrary(target_context.codegen(), "helper")
        library.counts_references = flags.nrt
        super().__init__(
            typing_context, target_context, library, argument_types, return_type, flags, locals
        )

    def compile_extra(self, function: Callable) -> Any:
        compiled = super().compile_extra(function)
        result = compiled.target_context.data_model_manager[compiled.signature.return_type]
        if result.contains_nrt_meminfo() and not compiled.library.counts_references:
            raise TypeError(f"{function.__name__} returns an array: make it an allocating_helper")
        return compiled


class _HelperLibrary(JITCodeLibrary):
    """The IR of one helper, and of those that it calls."""

    counts_references = True
    _for_callers: ModuleRef | None = None

    def _optimize_functions(self, module: ModuleRef) -> None:
        """Prune reference counts early, since they keep a loop from being vectorised."""
        if self.counts_references:
            super()._optimize_functions(module)

    def _optimize_final_module(self) -> None:
        """Keep the functions for the callers, and have LLVM emit no code for them here."""
        self._for_callers = self._final_module.clone()
        for function in self._for_callers.functions:
            if not function.is_declaration and function.linkage == Linkage.external:
                function.linkage = Linkage.linkonce_odr  # several callers may each bring a copy
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = Linkage.available_externally

    def _get_module_for_linking(self) -> ModuleRef:
        self._ensure_finalized()
        if self._for_callers is None:
            return super()._get_module_for_linking()
        return self._for_callers
