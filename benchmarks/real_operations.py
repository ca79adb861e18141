"""The operations of the real suite.

Each is a function that takes `Operands`, and returns the call of every contender by its name.
"""

import functools

import numpy as np
import scipy.sparse
import torch
from torch.nn import functional

import jitsparse as js
from benchmarks import losses, peers
from benchmarks.harness import OURS

SCIPY, TORCH, BAG = "SciPy", "torch", "embedding_bag"
WIDTHS = 16, 64, 256
BATCH = 256  # rows of a loss, and of `topk`


class Operands:
    """One matrix on one device, as each library holds it. On a GPU, cupyx stands for SciPy."""

    def __init__(self, source, device):
        self.device = torch.device(device)
        self.source = source
        self.n_rows, self.n_columns = source.shape
        self.ours = js.as_csr(source, device=device)
        self.torch = self.ours.to_torch()
        self.arrays = self.ours.indptr, self.ours.indices, self.ours.values
        self.rows = self.ours.row_indices()
        self.columns = self.ours.indices.long()
        self.sparse_module = scipy.sparse if self.device.type == "cpu" else peers.cupyx_sparse()
        self.scipy = self.sparse_module and self.sparse_module.csr_matrix(source)

    def with_source(self, source):
        """Return the operands of another SciPy matrix, on the same device."""
        return Operands(scipy.sparse.csr_array(source), self.device)

    def random(self, *shape):
        return torch.randn(shape, device=self.device)

    def shuffled(self, size):
        return torch.randperm(size, device=self.device)

    def array(self, tensor):
        """Return a tensor as the kind of array that `scipy` takes."""
        if self.device.type == "cpu":
            return tensor.detach().numpy().copy()
        return self.sparse_module and peers.optional("cupy").from_dlpack(tensor.detach())

    def available(self, calls):
        """Return the contenders that can run on this device, each under its library's name."""
        if self.device.type == "cpu":
            return calls
        calls = {name.replace(SCIPY, "cupyx"): call for name, call in calls.items()}
        if self.sparse_module is None:
            return {name: call for name, call in calls.items() if "cupyx" not in name}
        return calls


# Products


def product(A, width):
    dense = A.random(A.n_columns, width)
    array = A.array(dense)
    return {
        OURS: lambda: A.ours @ dense,
        BAG: lambda: peers.bag_of_arrays(*A.arrays, dense),
        TORCH: lambda: torch.mm(A.torch, dense),
        SCIPY: lambda: A.scipy @ array,
    }


def product_with_backward(A, width):
    """The peer is given the transpose ready made, as for a graph that every step uses."""
    dense = A.random(A.n_columns, width).requires_grad_()
    grad = A.random(A.n_rows, width)
    kept = peers.BagWithKeptTranspose(A.arrays, A.with_source(A.source.T).arrays)

    def with_backward(multiply):
        out = multiply(dense)
        return out, *torch.autograd.grad(out, dense, grad)

    return {
        OURS: lambda: with_backward(A.ours.__matmul__),
        f"{BAG}, with a kept transpose": lambda: with_backward(kept),
    }


def sampled_product(A, width):
    left, right = A.random(A.n_rows, width), A.random(A.n_columns, width)
    return {
        OURS: lambda: js.sampled_matmul(A.ours, left, right),
        "sampled_addmm": lambda: torch.sparse.sampled_addmm(A.torch, left, right.T, beta=0),
    }


def vector_product(A):
    vector = A.random(A.n_columns)
    array = A.array(vector)
    return {
        OURS: lambda: A.ours @ vector,
        TORCH: lambda: torch.mv(A.torch, vector),
        SCIPY: lambda: A.scipy @ array,
    }


def product_from_the_left(A):
    dense = A.random(64, A.n_rows)
    array = A.array(dense)
    return {
        OURS: lambda: dense @ A.ours,
        TORCH: lambda: dense @ A.torch,
        SCIPY: lambda: array @ A.scipy,
    }


def sparse_product(A):
    """The peers leave the columns of each row unsorted."""
    left, right = A.with_source(A.source[:300]), A.with_source(A.source.T)
    return {
        OURS: lambda: left.ours @ right.ours,
        TORCH: lambda: left.torch @ right.torch,
        SCIPY: lambda: left.scipy @ right.scipy,
    }


# Rearranging


def shuffled_rows(A):
    rows = A.shuffled(A.n_rows)
    array = A.array(rows)
    return {OURS: lambda: A.ours[rows], SCIPY: lambda: A.scipy[array]}


def some_columns(A):
    columns = A.shuffled(A.n_columns)[: A.n_columns // 4].sort().values
    array = A.array(columns)
    return {OURS: lambda: A.ours[:, columns], SCIPY: lambda: A.scipy[:, array]}


def elements(A):
    rows = torch.randint(A.n_rows, (10_000,), device=A.device)
    columns = torch.randint(A.n_columns, (10_000,), device=A.device)
    arrays = A.array(rows), A.array(columns)
    return {OURS: lambda: A.ours[rows, columns], SCIPY: lambda: A.scipy[arrays]}


def transpose(A):
    return {
        OURS: lambda: A.ours.T,
        TORCH: lambda: A.torch.to_sparse_csc().t(),
        SCIPY: lambda: A.scipy.T.tocsr(),
    }


def to_dense(A):
    return {OURS: A.ours.to_dense, TORCH: A.torch.to_dense, SCIPY: lambda: A.scipy.toarray()}


def from_coo(A):
    order = A.shuffled(A.ours.nnz)
    rows, columns, values = A.rows.int()[order], A.ours.indices[order], A.ours.values[order]
    coordinates = torch.stack([rows, columns]).long()
    entries = A.array(values), (A.array(rows), A.array(columns))
    shape = A.ours.shape

    def with_torch():
        tensor = torch.sparse_coo_tensor(coordinates, values, shape, check_invariants=False)
        return tensor.to_sparse_csr()

    return {
        OURS: lambda: js.CSRMatrix.from_coo(rows, columns, values, shape),
        TORCH: with_torch,
        SCIPY: lambda: A.sparse_module.csr_matrix(entries, shape),
    }


def stacking(A):
    return {
        OURS: lambda: torch.cat([A.ours, A.ours]),
        SCIPY: lambda: A.sparse_module.vstack([A.scipy, A.scipy], "csr"),
    }


def filtering(A):
    mask = A.random(A.ours.nnz) > 0
    array = A.array(mask)

    def with_scipy():
        kept = A.scipy.copy()
        kept.data *= array
        kept.eliminate_zeros()
        return kept

    return {OURS: lambda: A.ours.filter(mask), SCIPY: with_scipy}


def compacting(A):
    batch = A.with_source(A.source[:BATCH])

    def with_torch():
        indptr, indices, values = batch.arrays
        columns, places = indices.unique(return_inverse=True)
        shape = batch.n_rows, len(columns)
        matrix = torch.sparse_csr_tensor(
            indptr.long(), places, values, shape, check_invariants=False
        )
        return matrix, columns

    return {OURS: batch.ours.compact_columns, TORCH: with_torch}


def padding(A):
    length = 32

    def with_torch():
        indptr, indices, values = A.arrays
        entries = indptr[:-1, None] + torch.arange(length, device=A.device)
        mask = entries < indptr[1:, None]
        entries = entries * mask
        return indices[entries] * mask, values[entries] * mask, mask

    return {OURS: lambda: A.ours.to_padded(length), TORCH: with_torch}


def sampling(A):
    """The draws differ, so only their number in each row is compared."""
    k = 5

    def with_torch():
        indptr, indices, _ = A.arrays
        order = (A.rows + torch.rand(len(indices), dtype=torch.float64, device=A.device)).argsort()
        ranks = torch.arange(len(indices), device=A.device) - indptr[A.rows]
        return A.rows[order[ranks < k]].bincount(minlength=A.n_rows)

    return {OURS: lambda: A.ours.sample(k).indptr.diff(), TORCH: with_torch}


# Arithmetic


def _with_rows_shuffled(A):
    return A.with_source(A.source[np.random.default_rng(0).permutation(A.n_rows)])


def addition(A):
    B = _with_rows_shuffled(A)
    return {
        OURS: lambda: A.ours + B.ours,
        TORCH: lambda: A.torch + B.torch,
        SCIPY: lambda: A.scipy + B.scipy,
    }


def multiplication(A):
    B = _with_rows_shuffled(A)
    return {OURS: lambda: A.ours * B.ours, SCIPY: lambda: A.scipy.multiply(B.scipy)}


def _torch_with_values(A, values):
    indptr, indices, _ = A.arrays
    return torch.sparse_csr_tensor(indptr, indices, values, A.ours.shape, check_invariants=False)


def scaling_rows(A):
    factors = A.random(A.n_rows)
    indptr, indices, values = A.arrays
    array = A.array(factors)

    def with_torch():
        repeated = factors.repeat_interleave(indptr.diff(), output_size=len(indices))
        return _torch_with_values(A, values * repeated)

    def with_scipy():
        X = A.scipy
        scaled = X.data * array.repeat(X.indptr[1:] - X.indptr[:-1])
        return A.sparse_module.csr_matrix((scaled, X.indices, X.indptr), X.shape)

    calls = {OURS: lambda: A.ours * factors[:, None], TORCH: with_torch}
    return calls | {SCIPY: with_scipy} if A.device.type == "cpu" else calls


def scaling_columns(A):
    factors = A.random(A.n_columns)
    _, indices, values = A.arrays
    return {
        OURS: lambda: A.ours * factors,
        TORCH: lambda: _torch_with_values(A, values * factors.index_select(0, indices)),
    }


def logarithm(A):
    A = A.with_source(abs(A.source))
    return {OURS: A.ours.log1p, TORCH: A.torch.log1p, SCIPY: lambda: A.scipy.log1p()}


def comparison(A):
    bound = float(np.median(abs(A.source.data))) / 2
    return {OURS: lambda: A.ours > bound, SCIPY: lambda: A.scipy > bound}


# Statistics


def total(A, dim):
    ones = torch.ones(A.ours.shape[dim], device=A.device)
    array = A.array(ones)
    _, _, values = A.arrays
    if dim == 1:
        with_torch = functools.partial(torch.mv, A.torch, ones)
    else:
        with_torch = functools.partial(A.columns.bincount, values, A.n_columns)
    return {
        OURS: lambda: A.ours.sum(dim),
        TORCH: with_torch,
        SCIPY: lambda: A.scipy @ array if dim else array @ A.scipy,
    }


def variance(A, dim):
    _, _, values = A.arrays
    groups, size = (A.rows, A.n_rows) if dim else (A.columns, A.n_columns)

    def with_torch():
        precise = values.double()
        means = groups.bincount(precise, size) / A.ours.shape[dim]
        return groups.bincount(precise.square(), size) / A.ours.shape[dim] - means.square()

    def with_scikit_learn():
        from sklearn.utils.sparsefuncs import mean_variance_axis

        return mean_variance_axis(A.scipy, dim)[1]

    calls = {OURS: lambda: A.ours.var(dim, correction=0), TORCH: with_torch}
    return calls | {"scikit-learn": with_scikit_learn} if A.device.type == "cpu" else calls


def maximum(A, dim):
    _, _, values = A.arrays
    groups, size = (A.rows, A.n_rows) if dim else (A.columns, A.n_columns)
    return {
        OURS: lambda: A.ours.amax(dim),
        TORCH: lambda: values.new_zeros(size).scatter_reduce_(0, groups, values, "amax"),
        SCIPY: lambda: A.scipy.max(dim),
    }


def counting(A, dim):
    _, _, values = A.arrays
    groups, size = (A.rows, A.n_rows) if dim else (A.columns, A.n_columns)
    calls = {
        OURS: lambda: A.ours.count_nonzero(dim),
        TORCH: lambda: groups.bincount(values != 0, size),
    }
    return calls | {SCIPY: lambda: A.scipy.count_nonzero(dim)} if A.device.type == "cpu" else calls


def _exponentials(A):
    """Return each row's largest entry, each entry's exponential below that, and their sums."""
    _, _, values = A.arrays
    largest = values.new_full((A.n_rows,), -torch.inf).scatter_reduce_(0, A.rows, values, "amax")
    powers = (values - largest.index_select(0, A.rows)).exp()
    return largest, powers, values.new_zeros(A.n_rows).index_add_(0, A.rows, powers)


def softmax(A):
    def with_torch():
        _, powers, sums = _exponentials(A)
        return _torch_with_values(A, powers / sums.index_select(0, A.rows))

    return {OURS: A.ours.softmax, TORCH: with_torch}


def logsumexp(A):
    def with_torch():
        largest, _, sums = _exponentials(A)
        return largest + sums.log()

    return {OURS: A.ours.logsumexp, TORCH: with_torch}


# Losses and ranking, on one batch


def loss(A, ours, theirs, *, has_dispersion=False):
    """Time forward and backward. The peers get their target dense, or as coordinates, already."""
    target = A.with_source(abs(A.source[:BATCH]).minimum(100))
    operands = [A.random(*target.ours.shape).requires_grad_()]
    if has_dispersion:
        operands.append(A.random(A.n_columns).requires_grad_())

    def with_backward(function, target):
        value = function(operands[0], target, *operands[1:])
        return value, *torch.autograd.grad(value, operands)

    calls = {
        OURS: functools.partial(with_backward, ours, target.ours),
        TORCH: functools.partial(with_backward, theirs, target.ours.to_dense()),
    }
    if theirs in losses.AT_ENTRIES:
        entries = target.rows, target.columns, target.ours.values
        at_entries = losses.AT_ENTRIES[theirs]
        calls[f"{TORCH}, at the entries"] = functools.partial(with_backward, at_entries, entries)
    return calls


def ranking(A, share=None):
    """Rank dense scores, leaving out the entries: the best 10, or a `share` of the columns."""
    seen = A.with_source(A.source[:BATCH])
    scores = A.random(*seen.ours.shape)
    k = 10 if share is None else int(share * A.n_columns)
    masked = scores.clone()
    lowest = torch.tensor(-torch.inf, device=A.device)
    return {
        OURS: lambda: js.topk(scores, k, exclude=seen.ours).values,
        "torch.topk": lambda: masked.index_put_((seen.rows, seen.columns), lowest).topk(k).values,
    }


def _for_each(name, operation, parameter, values):
    """Return an operation once for each of some values, which fill the braces in its name."""
    return {
        name.format(value): functools.partial(operation, **{parameter: value}) for value in values
    }


def _torchs_losses(*names):
    return {
        f"`{name}`": functools.partial(
            loss, ours=getattr(js.losses, name), theirs=getattr(functional, name)
        )
        for name in names
    }


OPERATIONS = {
    **_for_each("`A @ B`, {} wide", product, "width", WIDTHS),
    **_for_each("Forward and backward of `A @ B`, {} wide", product_with_backward, "width", WIDTHS),
    **_for_each("`sampled_matmul`, {} wide", sampled_product, "width", WIDTHS),
    "`A @ vector`": vector_product,
    "`B @ A`, 64 high": product_from_the_left,
    "`A[:300] @ A.T`": sparse_product,
    "`A[rows]`, all shuffled": shuffled_rows,
    "`A[:, columns]`, a quarter": some_columns,
    "`A[rows, columns]`, 10,000": elements,
    "`A.T`": transpose,
    "`to_dense`": to_dense,
    "`from_coo`, shuffled": from_coo,
    "`torch.cat`": stacking,
    "`filter`": filtering,
    "`compact_columns` of a batch": compacting,
    "`to_padded(32)`": padding,
    "`sample(5)`": sampling,
    "`A + B`": addition,
    "`A * B`": multiplication,
    "Scaling rows": scaling_rows,
    "Scaling columns": scaling_columns,
    "`log1p`": logarithm,
    "`A > s`": comparison,
    **_for_each("`sum({})`", total, "dim", (0, 1)),
    **_for_each("`var({})`", variance, "dim", (0, 1)),
    **_for_each("`amax({})`", maximum, "dim", (0, 1)),
    **_for_each("`count_nonzero({})`", counting, "dim", (0, 1)),
    "`softmax`": softmax,
    "`logsumexp`": logsumexp,
    **_torchs_losses(
        "cross_entropy", "binary_cross_entropy_with_logits", "mse_loss", "poisson_nll_loss"
    ),
    "`negative_binomial_nll_loss`": functools.partial(
        loss,
        ours=js.losses.negative_binomial_nll_loss,
        theirs=losses.negative_binomial,
        has_dispersion=True,
    ),
    "`topk`, 10": ranking,
    "`topk`, a twelfth of the row": functools.partial(ranking, share=1 / 12),
    "`topk`, a quarter of the row": functools.partial(ranking, share=1 / 4),
}
