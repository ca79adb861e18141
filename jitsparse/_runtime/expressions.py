"""Floats with Python's arithmetic, which writes CUDA C++ as it runs. `Lanes` is its CPU twin."""

from collections.abc import Callable
from typing import Any


def _operator(symbol: str, is_reflected: bool = False) -> Any:
    def method(self: "Expression", other: Any) -> "Expression":
        names = self.name, self.like(other).name
        return self.define(f" {symbol} ".join(reversed(names) if is_reflected else names))

    return method


def _function(name: str) -> Any:
    return lambda self: self.define(f"{name}({self.name})")


class Expression:
    """A value of type `real` in a function, whose `body` gives a name to each distinct step."""

    def __init__(self, name: str, real: str, body: dict[str, str]) -> None:
        self.name, self.real, self.body, self.is_double = name, real, body, real == "float64"

    def define(self, code: str) -> "Expression":
        return Expression(self.body.setdefault(code, f"v{len(self.body)}"), self.real, self.body)

    def like(self, other: Any) -> "Expression":
        """Return a number as an expression of this type."""
        return other if isinstance(other, Expression) else self.define(f"{self.real}({other!r})")

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __lt__, __gt__ = _operator("<"), _operator(">")
    __neg__, __abs__ = _function("-"), _function("fabs")
    exp, log, log1p = _function("exp"), _function("log"), _function("log1p")

    def where(self, condition: "Expression", other: Any) -> "Expression":
        return self.define(f"{condition.name} ? {self.name} : {self.like(other).name}")


def structure_of(name: str, *members: tuple[str, Callable, str]) -> str:
    """Return a C++ type with a static function for each name, formula and type of floats.

    Each writes its `RESULTS` results into its last argument.
    """
    lines = [f"struct {name} {{"]
    for member, formula, real in members:
        body, parameters = dict[str, str](), [f"p{i}" for i in range(formula.__code__.co_argcount)]
        results = formula(*(Expression(own, real, body) for own in parameters))
        results = results if isinstance(results, tuple) else [results]
        signature = "".join(f"{real} {own}, " for own in parameters)
        lines += [f"static __device__ void {member}({signature}{real}* out) {{"]
        lines += [f"  const auto {own} = {code};" for code, own in body.items()]
        lines += [*(f"  out[{i}] = {result.name};" for i, result in enumerate(results)), "}"]
    return "\n".join([*lines, f"enum {{ RESULTS = {len(results)} }};", "};\n"])
