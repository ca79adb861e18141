"""What the back ends of the losses do alike to their operands."""

from collections.abc import Sequence

from torch import Tensor

from jitsparse._ops.losses.formulas import OF_COUNTS


def pad_to_three(operands: Sequence[Tensor]) -> list[Tensor]:
    """Repeat the first operand in place of those that a loss lacks. Its formulas ignore them."""
    return [*operands, operands[0], operands[0]][:3]


def check_counts(name: str, values: Tensor) -> None:
    """Raise if the target of a loss of counts has a negative value. It waits for a GPU."""
    if name in OF_COUNTS and (is_negative := values < 0).any():
        raise ValueError(f"target must hold counts, but has {values[is_negative][0]:g}")
