"""What to write instead of what a `CSRMatrix` lacks or refuses."""

_DENSE = "it would fill in the zeros. Write A.to_dense().{0}(), or A.with_values(A.values.{0}())"
_COO = "write A.row_indices(), A.indices and A.values"

#: By the name that users of SciPy, NumPy or torch would try.
INSTEAD = {
    "toarray": "write A.to_dense(), or A.to_dense().numpy()",
    "todense": "write A.to_dense()",
    "numpy": "write A.to_dense().numpy(), or A.to_scipy()",
    "astype": "write A.to(torch.float32), or A.float()",
    "copy": "write A.clone()",
    "data": "read A.values, and write A = A.with_values(values)",
    "multiply": "write A * B",
    "power": "write A ** p",
    "dot": "write A @ B",
    "getnnz": "write A.nnz, A.indptr.diff() for each row, or A.count_nonzero(dim)",
    "getrow": "write A[i]",
    "getcol": "write A[:, j]",
    "max": "write A.amax(dim)",
    "min": "write A.amin(dim)",
    "argmax": "write A.to_padded(1, order='value')[0] for the largest entry of each row",
    "std": "write A.var(dim).sqrt()",
    "maximum": "write A.clamp(min=s) for a number, or (A + B + abs(A - B)) / 2 for a matrix",
    "minimum": "write A.clamp(max=s) for a number, or (A + B - abs(A - B)) / 2 for a matrix",
    "diagonal": "write A[i, i], with i = torch.arange(min(A.shape))",
    "eliminate_zeros": "write A = A.filter(A.values != 0)",
    "transpose": "write A.T",
    "t": "write A.T",
    "nonzero": _COO,
    "tocoo": _COO,
    "row": _COO,
    "col": _COO,
    "tocsr": "write A.to_scipy()",
    "tocsc": "write A.T, whose rows are A's columns",
    "len(A)": "write A.shape[0], or A.nnz",
    "bool(A)": "it holds many truth values. Write A.count_nonzero() > 0",
    "np.asarray(A)": "write A.to_dense().numpy(), or A.to_scipy()",
    "A[...] = values": "write A.with_values(values), A.filter(mask) or A + B",
    "A == B": "it would be true at the zeros. Write (A != B).nnz == 0",
    "A + dense": "the result would be dense. Write A.to_dense() + dense",
    "A / B": "it would divide by the zeros. Write A * B.with_values(1 / B.values)",
    "as_csr of arrays": "write CSRMatrix.from_coo(rows, columns, values), or CSRMatrix.from_csr",
} | {name: _DENSE.format(name) for name in ("exp", "log", "sigmoid", "cos", "reciprocal", "rsqrt")}


class DenseResultError(TypeError, ValueError):
    """An operation would turn the zeros that are not stored into something else."""


def instead_of(name: str) -> str:
    return f"CSRMatrix does not offer {name}: {INSTEAD[name]}"
