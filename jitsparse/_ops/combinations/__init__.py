"""Combinations, by unranking."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from jitsparse._ops.combinations import cpu, cuda, portable
from jitsparse._ops.combinations.operators import combine
from jitsparse._ops.combinations.space import Space, space_of
from jitsparse._runtime.arguments import ValueAndRuntimeError, as_axis, as_integer
from jitsparse._runtime.backends import check_device, choose_backend
from jitsparse._runtime.hints import Array
from jitsparse._runtime.interop import as_operand, as_tensor
from jitsparse._runtime.tracing import uncompiled

#: An integer, an array, or nested lists of integers.
Integers = int | np.integer | Array | Sequence["Integers"]


def combinations(
    input: Array,
    r: int = 2,
    with_replacement: bool = False,
    *,
    dim: int = -1,
    start: int = 0,
    stop: int | None = None,
) -> Tensor:
    """Return the combinations of `r` items, in the order of `itertools`.

    A drop-in replacement for `torch.combinations` that allocates only its result.

    Parameters
    ----------
    input : Tensor or array
        Of any dtype. Gradients flow back to it.
    r : int
        The number of items in each combination.
    with_replacement : bool
        Let an item occur more than once.
    dim : int
        The dimension that holds the items.
    start, stop : int, optional
        Return only the ranks in ``range(start, stop)``, without computing those before them.

    Returns
    -------
    Tensor
        Shaped as `input`, with `dim` replaced by ``(count, r)``, or by ``(0,)`` if `r` is 0.

    Examples
    --------
    >>> js.combinations(torch.tensor([1, 2, 3])).tolist()
    [[1, 2], [1, 3], [2, 3]]
    >>> js.combinations(torch.arange(60), 30, start=10**17, stop=10**17 + 2).shape
    torch.Size([2, 30])
    """
    x, dim, space = items_of(input, r, with_replacement, dim)
    start = as_integer(start, "start")
    stop = space.size if stop is None else as_integer(stop, "stop")
    if not 0 <= start <= stop <= space.size:
        raise IndexError(
            f"start={start} and stop={stop} are out of range: there are {space.size} {space}, "
            f"so they need 0 <= start <= stop <= {space.size}"
        )
    return combine(x, dim, space.n, space.r, space.with_replacement, start, stop)


def iter_combinations(
    input: Array,
    r: int = 2,
    with_replacement: bool = False,
    *,
    dim: int = -1,
    batch_size: int = 65536,
) -> Iterator[Tensor]:
    """Yield the result of `combinations` in batches, in constant memory.

    Parameters
    ----------
    input, r, with_replacement, dim
        As for `combinations`.
    batch_size : int
        The number of combinations in each batch but the last.

    Examples
    --------
    >>> [batch.tolist() for batch in js.iter_combinations(torch.arange(3), batch_size=2)]
    [[[0, 1], [0, 2]], [[1, 2]]]
    """
    x, dim, space = items_of(input, r, with_replacement, dim)
    size = as_integer(batch_size, "batch_size", 1)
    total = space.size if space.r else 0
    return (
        combinations(x, r, with_replacement, dim=dim, start=start, stop=min(start + size, total))
        for start in range(0, total, size)
    )


@uncompiled
def unrank_combinations(ranks: Integers, n: int, r: int, with_replacement: bool = False) -> Tensor:
    """Return the combinations of ``range(n)`` that have the given ranks.

    Parameters
    ----------
    ranks : int, list, Tensor or array
        Positions in the order of `itertools`, counted from 0.
    n, r : int
        The number of items, and of those in each combination. There may be up to 2**63 - 1
        combinations.
    with_replacement : bool
        Let an item occur more than once.

    Returns
    -------
    Tensor
        int64 indices of shape ``(*ranks.shape, r)``.

    Examples
    --------
    >>> js.unrank_combinations(5, n=5, r=3)
    tensor([0, 3, 4])
    """
    space = space_of(n, r, with_replacement)
    numbers = _integers(ranks, "ranks", IndexError)
    if numbers.numel():
        for extreme in map(int, torch.aminmax(numbers)):
            if not 0 <= extreme < space.size:
                raise IndexError(f"rank {extreme} is out of range: there are {space.size} {space}")
    return unrank(numbers.view(-1), space).view(*numbers.shape, space.r)


@uncompiled
def rank_combinations(indices: Integers, n: int, with_replacement: bool = False) -> Tensor:
    """Return the ranks of combinations of ``range(n)``: the inverse of `unrank_combinations`.

    Parameters
    ----------
    indices : list, Tensor or array
        Combinations along the last dimension, each ascending.
    n : int
        The number of items.
    with_replacement : bool
        Let an item occur more than once.

    Returns
    -------
    Tensor
        int64 ranks of shape ``indices.shape[:-1]``.

    Examples
    --------
    >>> js.rank_combinations([[0, 1, 2], [0, 3, 4]], n=5)
    tensor([0, 5])
    """
    numbers = _integers(indices, "indices", ValueError)
    if not numbers.ndim:
        raise ValueError("indices must hold combinations along its last dimension; got a scalar")
    space = space_of(n, numbers.shape[-1], with_replacement)
    rows = numbers.view(math.prod(numbers.shape[:-1]), space.r)
    backend = choose_backend(rows.device, cpu, portable, cuda)
    ranks = backend.rank(rows, space) if space.size else rows.new_full((len(rows),), -1)
    if len(ranks) and ranks.min() < 0:
        raise ValueError(
            f"indices {rows[ranks.argmin()].tolist()} are not one of the {space}: they must "
            f"{'rise' if space.step else 'never fall'} and lie in range({space.n})"
        )
    return ranks.view(numbers.shape[:-1])


def items_of(input: Array, r: int, with_replacement: bool, dim: int) -> tuple[Tensor, int, Space]:
    """Check the arguments that describe a set of combinations."""
    x = as_operand(input, "input")
    if not x.ndim:
        raise ValueAndRuntimeError("input must have at least one dimension; got a 0-d tensor")
    check_device(x.device)
    dim = as_axis(dim, x.ndim)
    return x, dim, space_of(x.shape[dim], r, with_replacement)


def unrank(ranks: Tensor, space: Space) -> Tensor:
    """Do `unrank_combinations` on a vector of checked ranks."""
    return choose_backend(ranks.device, cpu, portable, cuda).unrank(ranks, space)


def _integers(source: Integers, name: str, too_large: type[Exception]) -> Tensor:
    """Return contiguous int64 numbers, never wrapped or rounded."""
    if not hasattr(source, "__dlpack__"):
        objects = np.array(source, object)  # NumPy would guess floats for some mixes of integers
        checked = [as_integer(number, name) for number in objects.flat]
        try:
            source = np.array(checked, np.int64).reshape(objects.shape)
        except OverflowError:
            raise too_large(f"{name} past int64 are out of range") from None
    numbers = as_tensor(source, name)
    if numbers.is_floating_point() or numbers.is_complex() or numbers.dtype is torch.bool:
        raise TypeError(f"{name} must be integers; got {numbers.dtype}")
    wide = numbers.long().contiguous()
    if numbers.dtype is torch.uint64 and (wide < 0).any():
        raise too_large(f"{name} past int64 are out of range")
    return wide
