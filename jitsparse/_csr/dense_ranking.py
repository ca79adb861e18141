"""The top k of dense scores, and of a product that is computed a tile at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from jitsparse._csr.matrix import CSRMatrix, arrays_of, wrap_trusted
from jitsparse._ops.matmul import match_operands
from jitsparse._ops.picking import top_columns
from jitsparse._runtime.dtypes import at_least_float32
from jitsparse._runtime.tracing import guard_or_false, is_plain, is_tracked, is_watched

BLOCK = 1 << 22  # scores that are computed at a time
# The fewest rows of a tile. With fewer, the right operand would be read too often.
FEWEST_ROWS = 16
FEWEST_DENSE_ROWS = 256  # if both operands are dense, when a tile can have only some columns
COLUMNS_PER_PLACE = 64  # of a tile at least, or merging the tiles' results would cost too much

#: Each row's best values, and their columns.
Top = tuple[Tensor, Tensor]
Factor = CSRMatrix | Tensor


class Rules(NamedTuple):
    """The checked options of `matmul_topk`."""

    k: int
    excluded: CSRMatrix
    bias: Tensor | None
    min_score: float | None


def ranked_blocks(left: Factor, right: Factor, rules: Rules) -> list[Top]:
    """Return the top k of each block of rows of a product that has a dense operand.

    The operands are rounded to the product's type, but the scores are not, so that few of them tie.
    """
    dtype = _product_dtype(left, right)
    precise = at_least_float32(dtype)
    right = right.to(dtype).to(precise)
    bias = None if rules.bias is None else rules.bias.to(dtype).to(precise)
    height, width = _tile_shape(left, right, rules.k)
    buffer = _reusable_tile(left, right, bias, height * width)
    if isinstance(left, CSRMatrix) and isinstance(right, Tensor):
        right = right.contiguous()  # or else each block would copy it

    results = []
    start = 0
    with torch.autocast(left.device.type, enabled=False):
        for block in _row_blocks(left, height):
            excluded = exclusions_of(rules.excluded, slice(start, start + block.shape[0]))
            tiles = _score_tiles(block.to(dtype).to(precise), right, bias, width, buffer)
            values, columns = _top_of_tiles(tiles, rules.k, excluded)
            if rules.min_score is not None:
                is_too_low = values < rules.min_score
                values = values.masked_fill(is_too_low, -torch.inf)
                columns = columns.masked_fill(is_too_low, -1)
            results.append((values.to(dtype), columns))
            start += block.shape[0]
    return results


def exclusions_of(excluded: CSRMatrix, rows: slice) -> CSRMatrix:
    """Return some rows of what is excluded. A single row stands for each."""
    n_rows = rows.stop - rows.start
    if guard_or_false(excluded.shape[0] == 1):
        return excluded[torch.zeros(n_rows, dtype=torch.int64, device="cpu")]
    return excluded if guard_or_false(excluded.shape[0] == n_rows) else excluded[rows]


def _product_dtype(left: Factor, right: Factor) -> torch.dtype:
    """Return the type of a product under any autocast, or raise if its operands do not fit."""
    examples = (torch.empty(0, dtype=side.dtype, device=side.device) for side in (left, right))
    example, _ = match_operands(*examples, names=("left", "right"))
    return example.dtype


def _tile_shape(left: Factor, right: Factor, k: int) -> tuple[int, int]:
    """Return how many rows and columns of scores to compute at a time."""
    n_rows, width = max(left.shape[0], 1), max(right.shape[1], 1)
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        fitting_width = BLOCK // min(n_rows, FEWEST_DENSE_ROWS)
        least_width = COLUMNS_PER_PLACE * max(k, 1)
        if width >= 2 * fitting_width:  # merging two tiles costs more than halving their height
            width = min(width, max(fitting_width, least_width))
    height = max(BLOCK // width, FEWEST_ROWS)
    return min(height, n_rows), width


def _reusable_tile(left: Factor, right: Factor, bias: Tensor | None, size: int) -> Tensor | None:
    """Return memory for every tile, if both operands are dense and nothing keeps the scores.

    New tiles would leave holes between the small results, and the heap would grow. But autograd
    and the compilers do not take `out=`.
    """
    if not (isinstance(left, Tensor) and isinstance(right, Tensor)) or is_watched():
        return None
    can_reuse = is_plain(left) and is_plain(right) and (bias is None or is_plain(bias))
    return right.new_empty(size) if can_reuse else None


def _row_blocks(matrix: Factor, step: int) -> Iterator[Factor]:
    """Yield up to `step` rows at a time, at least once. A lazy matrix is read a block at a time."""
    is_lazy = isinstance(matrix, CSRMatrix) and not matrix._has_arrays
    for piece in map(wrap_trusted, matrix._blocks()) if is_lazy else [matrix]:  # type: ignore[union-attr]
        for start in range(0, max(piece.shape[0], 1), step):
            yield piece[start : start + step]


def _score_tiles(
    block: Factor, right: Factor, bias: Tensor | None, width: int, buffer: Tensor | None
) -> Iterator[Tensor]:
    """Yield a block's scores, `width` columns at a time. The next tile may overwrite them."""
    if not (isinstance(block, Tensor) and isinstance(right, Tensor)):
        scores = torch.matmul(block, right)  # type: ignore[arg-type]
        yield scores if bias is None else scores + bias
        return
    for start in range(0, max(right.shape[1], 1), width):
        some_right = right[:, start : start + width]
        shape = block.shape[0], some_right.shape[1]
        out = None if buffer is None else buffer[: shape[0] * shape[1]].view(shape)
        if bias is None:
            yield torch.mm(block, some_right, out=out)
        else:
            yield torch.addmm(bias[start : start + width], block, some_right, out=out)


def _top_of_tiles(tiles: Iterator[Tensor], k: int, excluded: CSRMatrix) -> Top:
    """Return the top k of rows whose scores come as tiles, from left to right."""
    best: Top | None = None
    start = 0
    for scores in tiles:
        stop = start + scores.shape[1]
        is_whole = guard_or_false(scores.shape[1] == excluded.shape[1])
        values, columns = top_of_dense(scores, k, excluded if is_whole else excluded[:, start:stop])
        if best is None:
            best = values, columns
        else:
            best = _merged(best, (values, (columns + start).where(columns >= 0, -1)), k)
        start = stop
    assert best is not None
    return best


def _merged(earlier: Top, later: Top, k: int) -> Top:
    """Return the best of two results. Ties go to the earlier, and padding loses even to -inf."""
    values, columns = (torch.cat(pair, 1) for pair in zip(earlier, later, strict=True))
    padding_last = (columns < 0).to(torch.uint8).argsort(dim=1, stable=True)
    values, columns = values.gather(1, padding_last), columns.gather(1, padding_last)
    indptr = columns.new_zeros(len(columns) + 1, dtype=torch.int32)
    no_exclusions = indptr, indptr[:0]
    places = top_columns(values.detach(), k, *no_exclusions)
    return values.gather(1, places), columns.gather(1, places)


def top_of_dense(scores: Tensor, k: int, excluded: CSRMatrix) -> Top:
    indptr, indices, _, _ = arrays_of(excluded)
    columns = top_columns(scores.detach(), k, indptr, indices)
    if guard_or_false(scores.shape[1] == 0):
        return torch.nn.functional.pad(scores, (0, k), value=-torch.inf), columns
    if is_tracked(scores):  # `gather` would keep all scores for backward
        rows = torch.arange(scores.shape[0], device=scores.device)
        best = scores[rows[:, None], columns]
    else:
        best = scores.gather(1, columns.clamp(min=0))
    return best.where(columns >= 0, -torch.inf), columns
