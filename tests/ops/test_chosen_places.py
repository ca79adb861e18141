"""Scores and losses at chosen places, against masked dense torch in values and gradients."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import jitsparse as js
from jitsparse._csr import dense_ranking

SHAPE = 7, 11
each_seed = pytest.mark.parametrize("seed", range(3))
each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "rows"])


class Draws:
    def __init__(self, seed, device="cpu"):
        self.device = device
        self.generator = torch.Generator().manual_seed(seed)

    def learned(self, *shape):
        drawn = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        return drawn.to(self.device).requires_grad_()

    def whole(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator).double().to(self.device)

    def mask(self, *shape, share=0.5):
        """Return a mask whose second row, if it has one, is empty."""
        mask = torch.rand(shape, generator=self.generator) < share
        mask[1:2] = False
        return mask.to(self.device)


def stored_at(mask, dense):
    """Return the matrix that stores a tensor's elements where a mask is true, zeros included."""
    return js.CSRMatrix.from_coo(*mask.nonzero().T, dense[mask], mask.shape)


def assert_same_with_gradients(ours, theirs, inputs):
    assert_close(ours, theirs)
    weights = torch.linspace(1, 2, theirs.numel(), dtype=theirs.dtype, device=theirs.device).view(
        theirs.shape
    )
    our_gradients = torch.autograd.grad(ours, inputs, weights, retain_graph=True)
    assert_close(
        [g.to_dense() for g in our_gradients], torch.autograd.grad(theirs, inputs, weights)
    )


def negative_binomial(log_mean, counts, log_theta):
    theta = log_theta.exp()
    return -torch.distributions.NegativeBinomial(theta, logits=log_mean - log_theta).log_prob(
        counts
    )


#: By name, our loss and torch's for each element. Each takes one more number for each column.
ELEMENTWISE = {
    "bce": (
        lambda x, y, _, **options: js.losses.binary_cross_entropy_with_logits(x, y, **options),
        lambda x, y, _: F.binary_cross_entropy_with_logits(x, y, reduction="none"),
    ),
    "weighted bce": (
        lambda x, y, weight, **options: js.losses.binary_cross_entropy_with_logits(
            x, y, pos_weight=weight, **options
        ),
        lambda x, y, weight: weight * y * F.softplus(-x) + (1 - y) * F.softplus(x),
    ),
    "mse": (
        lambda x, y, _, **options: js.losses.mse_loss(x, y, **options),
        lambda x, y, _: (x - y) ** 2,
    ),
    "poisson": (
        lambda x, y, _, **options: js.losses.poisson_nll_loss(x, y, **options),
        lambda x, y, _: F.poisson_nll_loss(x, y, reduction="none"),
    ),
    "negative binomial": (js.losses.negative_binomial_nll_loss, negative_binomial),
}


@each_reduction
@pytest.mark.parametrize("name", ELEMENTWISE)
@pytest.mark.parametrize("shares_places", [True, False])
def test_only_the_stored_scores_count(name, reduction, shares_places, device):
    ours, theirs = ELEMENTWISE[name]
    draws = Draws(0, device)
    scores, by_column, mask = draws.learned(*SHAPE), draws.learned(SHAPE[1]), draws.mask(*SHAPE)
    labels = draws.whole(0, 2, *SHAPE)
    sparse_scores = stored_at(mask, scores)
    target = js.as_csr(labels)
    if shares_places:
        target = sparse_scores.with_values(labels[mask])

    result = ours(sparse_scores, target, by_column, reduction=reduction)
    losses = theirs(scores, labels, by_column) * mask
    expected = {"mean": losses.sum() / mask.sum(), "sum": losses.sum(), "rows": losses.sum(1)}
    inputs = [scores, by_column] if name in ("weighted bce", "negative binomial") else [scores]
    assert_same_with_gradients(result, expected[reduction], inputs)


@pytest.mark.parametrize("shape", [(), (1,), (11,), (7, 1), (7, 11)])
def test_pos_weight_broadcasts_as_in_torch(shape, device):
    draws = Draws(0, device)
    scores, labels = draws.learned(*SHAPE), draws.whole(0, 3, *SHAPE) / 2
    weight = draws.whole(0, 9, *shape)
    result = js.losses.binary_cross_entropy_with_logits(
        scores, js.as_csr(labels), pos_weight=weight
    )
    expected = F.binary_cross_entropy_with_logits(scores, labels, pos_weight=weight)
    assert_same_with_gradients(result, expected, [scores])


@each_reduction
def test_cross_entropy_is_a_softmax_over_each_rows_scores(reduction, device):
    draws = Draws(0, device)
    scores, mask = draws.learned(*SHAPE), draws.mask(*SHAPE)
    labels = draws.whole(0, 3, *SHAPE) * mask
    matrix, target = stored_at(mask, 50 * scores), js.as_csr(labels)
    log_chances = (50 * scores).masked_fill(~mask, -1e9).log_softmax(1)
    assert_close(F.log_softmax(matrix, 1).values, log_chances[mask])
    rows = -(labels * log_chances).sum(1)
    expected = {"mean": rows.mean(), "sum": rows.sum(), "rows": rows}[reduction]
    result = js.losses.cross_entropy(matrix, target, reduction=reduction)
    assert_close(result, expected)
    assert_same_with_gradients(result, expected, [scores])


def test_a_label_without_a_score_raises_but_a_stored_zero_does_not():
    scores = js.as_csr([[1.0, 0, -torch.inf], [0, 2, 0]])
    with pytest.raises(ValueError, match="no score: row 1, column 2"):
        js.losses.cross_entropy(scores, js.as_csr([[1, 0, 0], [0, 0, 1]]))
    assert js.losses.cross_entropy(scores, js.CSRMatrix.from_coo([0, 1], [0, 2], [1, 0])) == 0
    with pytest.raises(ValueError, match="target's shape"):
        js.losses.mse_loss(scores, js.as_csr([[1, 0], [0, 1]]))


@each_seed
@pytest.mark.parametrize("sparse_grad", [False, True])
def test_sampled_scores_take_a_bias(seed, sparse_grad):
    draws = Draws(seed)
    left, right, bias = draws.learned(7, 3), draws.learned(11, 3), draws.learned(11)
    mask = draws.mask(*SHAPE, share=0.2)
    scores = js.sampled_matmul(js.as_csr(mask), left, right, bias=bias, sparse_grad=sparse_grad)
    (bias_grad,) = torch.autograd.grad(scores.values.sum(), bias, retain_graph=True)
    assert bias_grad.is_sparse == sparse_grad
    expected = F.linear(left, right, bias)[mask]
    assert_same_with_gradients(scores.values, expected, [left, right, bias])


def test_a_step_moves_only_the_biases_that_were_scored(device):
    head = torch.nn.Linear(3, 5, device=device)
    before = head.bias.detach().clone()
    pattern = js.as_csr([[0, 1, 0, 1, 0], [0, 1, 0, 0, 0]], device=device)
    hidden = torch.ones(2, 3, device=device)
    scores = js.sampled_matmul(pattern, hidden, head.weight, bias=head.bias, sparse_grad=True)
    js.losses.binary_cross_entropy_with_logits(scores, pattern).backward()
    js.SparseAdam(head.parameters()).step()
    assert (head.bias > before).tolist() == [False, True, False, True, False]


@pytest.mark.parametrize(
    ("bias", "error"),
    [(torch.ones(3), ValueError), (torch.ones(1, 2), ValueError), (np.ones(2), TypeError)],
)
def test_a_bias_that_does_not_fit_is_refused(bias, error):
    square = torch.ones(2, 2)
    with pytest.raises(error, match="bias"):
        js.sampled_matmul(js.as_csr(square), square, square, bias=bias)
    with pytest.raises(error, match="bias"):
        js.matmul_topk(square, square, 1, bias=bias)


def expected_top(scores, competes, k):
    """Return the values and columns of a stable sort, in which some scores do not compete."""
    order = scores.detach().argsort(dim=1, descending=True, stable=True)
    competing_first = (~competes).gather(1, order).byte().argsort(dim=1, stable=True)
    columns = order.gather(1, competing_first)[:, :k]
    is_real = competes.gather(1, columns)
    return scores.gather(1, columns).where(is_real, -torch.inf), columns.where(is_real, -1)


def assert_top(top, expected, inputs):
    values, columns = expected
    assert_close(top.indices, columns)
    assert_close(top.values, values)
    matrix = js.CSRMatrix.from_topk(top, SHAPE[1])
    assert matrix.nnz == (columns >= 0).sum()
    spare_column = values.new_zeros(SHAPE[0], SHAPE[1] + 1)
    dense = spare_column.scatter(1, columns % (SHAPE[1] + 1), values)[:, :-1]
    assert_same_with_gradients(matrix.to_dense(), dense, inputs)


@each_seed
@pytest.mark.parametrize("kinds", ["dense dense", "sparse dense", "dense sparse", "sparse sparse"])
def test_matmul_topk_obeys_bias_least_score_and_exclusions(kinds, seed, device, monkeypatch):
    monkeypatch.setattr(dense_ranking, "BLOCK", 12)
    monkeypatch.setattr(dense_ranking, "COLUMNS_PER_PLACE", 1)
    monkeypatch.setattr(dense_ranking, "FEWEST_ROWS", 3)
    draws = Draws(seed, device)
    for has_bias, min_score, n_excluded_rows in [
        (True, None, 1),
        (False, 2, 7),
        (True, 1, 7),
        (False, 0, 1),
        (False, -1, 7),
    ]:
        left, right = draws.whole(-2, 3, 7, 4), draws.whole(-1, 3, 4, 11)  # so that scores tie
        masks = left != 0, right != 0
        bias = draws.whole(-2, 3, 11)
        inputs = [tensor.requires_grad_() for tensor in (left, right, bias)[: 2 + has_bias]]
        excluded = draws.mask(n_excluded_rows, 11, share=0.3)
        left, right = left * masks[0], right * masks[1]
        scores = left @ right + bias * has_bias
        competes = ~excluded & (scores >= (-torch.inf if min_score is None else min_score))
        if kinds == "sparse sparse":
            competes &= masks[0].double() @ masks[1].double() > 0
        operands = [
            stored_at(mask, side) if kind == "sparse" else side
            for kind, mask, side in zip(kinds.split(), masks, (left, right), strict=True)
        ]
        options = {"exclude": js.as_csr(excluded), "min_score": min_score}
        top = js.matmul_topk(*operands, 4, bias=bias if has_bias else None, **options)
        assert_top(top, expected_top(scores, competes, 4), inputs)


def test_a_score_of_minus_infinity_beats_the_padding_of_an_earlier_tile(monkeypatch):
    monkeypatch.setattr(dense_ranking, "BLOCK", 2)
    monkeypatch.setattr(dense_ranking, "COLUMNS_PER_PLACE", 1)
    right, exclude = torch.tensor([[1, 1, -torch.inf, 1]]), js.as_csr([[1, 0, 0, 1]])
    assert js.matmul_topk(torch.ones(1, 1), right, 2, exclude=exclude).indices.tolist() == [[1, 2]]


@pytest.mark.parametrize("as_operand", [js.as_csr, torch.as_tensor])
def test_min_score_is_compared_in_the_type_of_the_scores(as_operand):
    right = torch.tensor([[0.7, 0.69, torch.nan] * 50])
    top = js.matmul_topk(as_operand([[1.0]]).float(), as_operand(right), 150, min_score=0.7)
    assert (top.indices >= 0).sum() == 100
    with pytest.raises(ValueError, match="min_score"):
        js.matmul_topk(right.T, right, 1, min_score=torch.nan)


@each_seed
@pytest.mark.parametrize("is_sparse", [True, False])
@pytest.mark.parametrize("n_excluded_rows", [1, 7])
def test_topk_takes_a_matrix_and_one_excluded_row(is_sparse, n_excluded_rows, seed, device):
    draws = Draws(seed, device)
    scores, mask = draws.whole(-3, 3, *SHAPE).requires_grad_(), draws.mask(*SHAPE)
    excluded = draws.mask(n_excluded_rows, 11, share=0.3)
    operand = stored_at(mask, scores) if is_sparse else scores
    top = js.topk(operand, 5, exclude=js.as_csr(excluded))
    competes = ~excluded & (mask | (not is_sparse))
    assert_top(top, expected_top(scores, competes, 5), [scores])


def test_from_topk_takes_torchs_result_and_refuses_what_is_none():
    scores = torch.tensor([[0.0, 3, -1], [4, 0, 5]])
    matrix = js.CSRMatrix.from_topk(scores.topk(2), 3)
    assert (matrix.indices.tolist(), matrix.values.tolist()) == ([0, 1, 0, 2], [0, 3, 4, 5])
    with pytest.raises((ValueError, IndexError)):
        js.CSRMatrix.from_topk(scores.topk(2), 2)
    with pytest.raises((ValueError, IndexError)):
        js.CSRMatrix.from_topk((scores, torch.full((2, 3), -2)), 3)
    with pytest.raises(ValueError, match="rows, k"):
        js.CSRMatrix.from_topk(scores[0].topk(2), 3)
    with pytest.raises(TypeError, match="pair"):
        js.CSRMatrix.from_topk(scores, 3)


@pytest.mark.slow
def test_all_of_it_compiles_as_one_graph():
    draws = Draws(0)
    hidden, weight, bias = draws.learned(7, 3), draws.learned(11, 3), draws.learned(11)
    mask = draws.mask(*SHAPE)
    pattern, labels = js.as_csr(mask.double()), js.as_csr(draws.whole(0, 2, *SHAPE) * mask)
    banned = js.as_csr(draws.mask(1, 11))

    def loss(hidden, weight, bias):
        scores = js.sampled_matmul(pattern, hidden, weight, bias=bias)
        total = js.losses.cross_entropy(scores, labels)
        total += js.losses.binary_cross_entropy_with_logits(scores, labels, pos_weight=bias)
        best = js.matmul_topk(hidden, weight.T, 3, bias=bias, min_score=0.5, exclude=banned)
        total += js.CSRMatrix.from_topk(best, 11).sum()
        matches = js.matmul_topk(scores, scores.T, 2, bias=bias[:7], min_score=0.1)
        total += js.CSRMatrix.from_topk(matches, 7).sum()
        return total + js.CSRMatrix.from_topk(js.topk(scores, 2, exclude=banned), 11).sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    inputs = [hidden, weight, bias]
    results = compiled(*inputs), loss(*inputs)
    assert_close(*[(result, *torch.autograd.grad(result, inputs)) for result in results])
