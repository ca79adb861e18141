"""Drawing entries from rows, uniformly and without replacement."""

from torch import Tensor

from jitsparse._ops import rearranging
from jitsparse._ops.rearranging import Arrays
from jitsparse._ops.sampling import cpu, portable
from jitsparse._ops.structure import Csr, accumulate
from jitsparse._runtime.arguments import as_positions
from jitsparse._runtime.backends import choose_backend
from jitsparse._runtime.cuda import upload
from jitsparse._runtime.dtypes import index_select
from jitsparse._runtime.interop import from_numpy
from jitsparse._runtime.operators import operator


@operator(fake=rearranging.fake_rows, gradients={"values": rearranging.move_back}, capturable=False)
def sample_entries(
    indptr: Tensor, indices: Tensor, values: Tensor, n_columns: int, rows: Tensor, k: int,
    seed: Tensor,
) -> Arrays:  # fmt: skip
    """Return the matrix of at most `k` entries of each of `rows`. It reads no others."""
    matrix = rearranging.plain(indptr, indices, values, n_columns)
    rows = upload(from_numpy(as_positions(rows, matrix.shape[0])), values.device)
    starts, stops = (indptr.index_select(0, own).long() for own in (rows, rows + 1))
    if values.is_cpu and not ((starts >= 0) & (starts <= stops) & (stops <= matrix.nnz)).all():
        matrix.raise_invalid()
    offsets = accumulate((stops - starts).clamp(max=min(k, matrix.nnz)))
    entries = choose_backend(values.device, cpu, portable).draw(starts, stops, offsets, int(seed))
    drawn = Csr(
        offsets, index_select(indices, entries), index_select(matrix.values, entries), n_columns
    )
    if values.is_cpu and not drawn.is_canonical():  # a mapped file is checked only as it is read
        matrix.raise_invalid()
    return rearranging.as_arrays(drawn, matrix)
