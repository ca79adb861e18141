"""Scores at chosen places: partly measured labels, a sampled softmax, and the best matches."""

import numpy as np
import scipy.sparse
import torch
from torch.nn import functional as F

import jitsparse as js
from benchmarks import peers, workloads
from benchmarks.harness import OURS, no_check, race, same

TABLE = "chosen"
GATHERING = "torch, gathering the rows"
MASKED = "torch, dense and masked"
FEWER_LABELS = "jitsparse, with 300,000 labels"
IN_BLOCKS = "torch, in blocks of 128 rows"
SPECIALIST = "sparse_dot_topn"
TOP = 10
MOST_MATCHES = 64  # more than any text of banking77 has
LEAST_COSINE = 0.8


def run(options):
    torch.manual_seed(0)
    yield _measured_tasks(options)
    yield _sampled_softmax(options)
    yield _ranking_with_a_bias(options)
    if peers.has_real_data() and peers.optional("sklearn") and peers.optional("sparse_dot_topn"):
        yield _matches(options)


def _measured_tasks(options):
    n_rows = 16 if options.quick else 1024
    head = torch.nn.Linear(512, 3500)
    hidden = torch.randn(n_rows, 512, requires_grad=True)
    places = js.as_csr(workloads.even_rows(n_rows, 3500, 5))
    measured = places.with_values(torch.randint(2, (places.nnz,)).float())
    rows, columns, labels = measured.row_indices(), measured.indices.long(), measured.values

    def ours():
        scores = js.sampled_matmul(measured, hidden, head.weight, bias=head.bias)
        return js.losses.binary_cross_entropy_with_logits(scores, measured)

    def gathering():
        weights = head.weight.index_select(0, columns)
        products = torch.linalg.vecdot(hidden.index_select(0, rows), weights)
        return F.binary_cross_entropy_with_logits(products + head.bias[columns], labels)

    def masked():
        return F.binary_cross_entropy_with_logits(head(hidden)[rows, columns], labels)

    def with_backward(loss):
        return lambda: torch.autograd.grad(loss(), [hidden, head.weight, head.bias])

    calls = {OURS: ours, GATHERING: gathering, MASKED: masked}
    calls = {name: with_backward(loss) for name, loss in calls.items()}
    case = "A head of 3,500 tasks, 5 measured in each of 1,024 rows, with backward"
    return race(options, TABLE, case, calls, {GATHERING: 2.5}, rounds=21)


def _softmax_step(n_labels, n_rows=256, n_negatives=64, width=128):
    """Return a training step that draws new labels and negatives."""
    weight = torch.nn.Parameter(torch.full((n_labels, width), 0.01))
    bias = torch.nn.Parameter(torch.zeros(n_labels))
    optimizer = js.SparseAdam([weight, bias])
    hidden = torch.randn(n_rows, width, requires_grad=True)
    rows, shape = torch.arange(n_rows)[:, None], (n_rows, n_labels)

    def step():
        drawn = torch.randint(n_labels, (n_rows, 1 + n_negatives))
        labels = js.CSRMatrix.from_coo(rows, drawn[:, :1], shape=shape)
        candidates = js.CSRMatrix.from_coo(rows, drawn, shape=shape)
        optimizer.zero_grad()
        scores = js.sampled_matmul(candidates, hidden, weight, bias=bias, sparse_grad=True)
        js.losses.cross_entropy(scores, labels).backward()
        optimizer.step()

    for _ in range(n_labels // 20_000):  # until most pages of the moments have been touched
        step()
    return step


def _sampled_softmax(options):
    calls = {
        OURS: _softmax_step(int(3_000_000 * options.scale)),
        FEWER_LABELS: _softmax_step(int(300_000 * options.scale)),
    }
    case = "A step of a sampled softmax over 3 million labels, with a bias"
    return race(options, TABLE, case, calls, {FEWER_LABELS: 1 / 1.3}, rounds=41, check=no_check)


def _ranking_with_a_bias(options):
    n_items = int(300_000 * options.scale)
    users, items, bias = torch.randn(512, 128), torch.randn(n_items, 128), torch.randn(n_items)

    def in_blocks():
        best = [F.linear(block, items, bias).topk(TOP).values for block in users.split(128)]
        return torch.cat(best)

    calls = {
        OURS: lambda: js.matmul_topk(users, items.T, TOP, bias=bias).values,
        IN_BLOCKS: in_blocks,
    }
    case = "`matmul_topk` of dense 512 × 128 and 128 × 300,000, with a bias"
    return race(options, TABLE, case, calls, {IN_BLOCKS: 1}, rounds=5)


def _matches(options):
    from sparse_dot_topn import sp_matmul_topn

    texts, _ = workloads.intents(100 if options.quick else 1)
    texts = scipy.sparse.csr_matrix(texts, dtype=np.float32)
    index = texts.T.tocsr()
    our_texts, our_index = js.as_csr(texts), js.as_csr(index)
    settings = {"threshold": LEAST_COSINE, "n_threads": torch.get_num_threads()}

    def ours():
        best = js.matmul_topk(our_texts, our_index, MOST_MATCHES, min_score=LEAST_COSINE)
        return js.CSRMatrix.from_topk(best, index.shape[1])

    expected = ours()
    assert expected.indptr.diff().max() < MOST_MATCHES

    def check(name, result):
        same(expected.values, js.as_csr(result).values)

    calls = {
        OURS: ours,
        SPECIALIST: lambda: sp_matmul_topn(texts, index, MOST_MATCHES, **settings),
    }
    case = "All matches above 0.8 within banking77, as a matrix"
    return race(options, TABLE, case, calls, {SPECIALIST: 3}, check=check)
