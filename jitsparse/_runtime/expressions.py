"""Floats with Python's arithmetic, which writes CUDA C++ as it runs. `Lanes` is its CPU twin."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


def _operator(symbol: str, *, reflected: bool = False) -> Callable[..., "Expression"]:
    def method(self: "Expression", other: "Expression | float") -> "Expression":
        left, right = self.name, self.like(other).name
        if reflected:
            left, right = right, left
        return self.define(f"{left} {symbol} {right}")

    return method


def _function(name: str) -> Callable[..., "Expression"]:
    def method(self: "Expression") -> "Expression":
        return self.define(f"{name}({self.name})")

    return method


class Expression:
    """A variable of the C++ type `real`, within a function that is being written.

    `body` is that function so far: for the code of each distinct step, the name of its variable.
    """

    def __init__(self, name: str, real: str, body: dict[str, str]) -> None:
        self.name = name
        self.real = real
        self.body = body
        self.is_double = real == "float64"

    def define(self, code: str) -> "Expression":
        """Return the variable that holds `code`, which is added to the function if it is new."""
        name = self.body.setdefault(code, f"v{len(self.body)}")
        return Expression(name, self.real, self.body)

    def like(self, other: "Expression | float") -> "Expression":
        """Return a number as an expression of this type."""
        return other if isinstance(other, Expression) else self.define(f"{self.real}({other!r})")

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__ = _operator("-")
    __rsub__ = _operator("-", reflected=True)
    __truediv__ = _operator("/")
    __rtruediv__ = _operator("/", reflected=True)
    __lt__ = _operator("<")
    __gt__ = _operator(">")
    __neg__ = _function("-")
    __abs__ = _function("fabs")
    exp = _function("exp")
    log = _function("log")
    log1p = _function("log1p")

    def where(self, condition: "Expression", other: "Expression | float") -> "Expression":
        """Keep this value if `condition` holds, and take `other` if not, as a tensor does."""
        return self.define(f"{condition.name} ? {self.name} : {self.like(other).name}")


class Method(NamedTuple):
    """A formula that is to become a static function of a C++ type."""

    name: str
    formula: Callable
    real: str  # "float32" or "float64"


def cpp_struct(name: str, methods: Sequence[Method]) -> str:
    """Return a C++ type with some methods. Each writes `RESULTS` numbers into its last argument."""
    lines = [f"struct {name} {{"]
    for method in methods:
        body: dict[str, str] = {}
        parameters = [f"p{i}" for i in range(method.formula.__code__.co_argcount)]
        results = method.formula(*[Expression(name, method.real, body) for name in parameters])
        if not isinstance(results, tuple):
            results = (results,)
        declarations = "".join(f"{method.real} {name}, " for name in parameters)
        lines.append(f"static __device__ void {method.name}({declarations}{method.real}* out) {{")
        lines += [f"  const auto {name} = {code};" for code, name in body.items()]
        lines += [f"  out[{i}] = {result.name};" for i, result in enumerate(results)]
        lines.append("}")
    lines.append(f"enum {{ RESULTS = {len(results)} }};")
    lines.append("};\n")
    return "\n".join(lines)
