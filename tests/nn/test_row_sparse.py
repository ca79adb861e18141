"""Training with row-sparse gradients: sampled products, decay, clipping and compiled steps."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import jitsparse as js
from tests.support import random_csr

X = random_csr(0, 8, 30)


def test_a_sampled_product_has_the_dense_gradient_in_its_own_rows(device, threads):
    pattern = js.as_csr(X, device=device).sample(2)
    left, right = (torch.randn(n, 5, device=device, requires_grad=True) for n in X.shape)
    (for_left, for_right), expected = (
        torch.autograd.grad(
            js.sampled_matmul(pattern, left, right, sparse_grad=is_sparse).square().sum(),
            (left, right),
        )
        for is_sparse in (True, False)
    )
    assert for_right.indices()[0].tolist() == sorted(set(pattern.indices.tolist()))
    assert_close((for_left, for_right.to_dense()), expected)
    with pytest.raises(ValueError, match="parameter itself"):
        js.sampled_matmul(pattern, left, right * 2, sparse_grad=True)


def test_a_sampled_product_under_autocast_keeps_the_weights_type():
    right = nn.Parameter(torch.randn(30, 5))
    with torch.autocast("cpu"):
        js.sampled_matmul(X, torch.randn(8, 5).bfloat16(), right, sparse_grad=True).sum().backward()
    assert right.grad.is_sparse
    assert right.grad.dtype == torch.float32


@pytest.mark.parametrize("source", [js.as_csr(X), X.tocsc(), js.as_csr(X).to_torch().to_sparse()])
def test_the_mean_divides_by_the_number_of_entries(source):
    layer = js.SparseEmbeddingBag(30, 4, mode="mean")
    array = torch.tensor(X.toarray())
    results = layer(source), array @ layer.weight / array.count_nonzero(1).clamp(min=1)[:, None]
    assert_close(*results, atol=1e-4, rtol=1e-5)
    assert_close(
        *(torch.autograd.grad(result.sum(), layer.weight)[0].to_dense() for result in results)
    )


def test_decay_is_adamws_on_the_touched_rows(device):
    start, grad = torch.randn(2, 4, 3, device=device)
    ours, dense, theirs = (nn.Parameter(start.clone()) for _ in range(3))
    optimizers = (
        js.SparseAdam([ours, dense], 0.1, weight_decay=0.5),
        torch.optim.AdamW([theirs], 0.1, weight_decay=0.5),
    )
    for _ in range(3):
        dense.grad, theirs.grad = grad, grad
        ours.grad = torch.sparse_coo_tensor([[1, 3]], grad[1::2], grad.shape, device=device)
        for optimizer in optimizers:
            optimizer.step()
    assert_close(
        (dense, ours[1::2], ours[::2]), (theirs, theirs[1::2], start[::2]), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("is_sparse", [True, False])
def test_float16_takes_sound_steps_also_after_a_checkpoint(is_sparse, device):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.zeros(9, 8, dtype=torch.half, device=device))
    optimizer = js.SparseAdam([weight], 0.01)
    for _ in range(60):
        grad = (0.001 + 0.0005 * torch.randn(9, 8)).to(weight)
        weight.grad = grad.to_sparse(1) if is_sparse else grad
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert -0.61 < weight.min() <= weight.max() < -0.4


@pytest.mark.parametrize("start", [torch.ones(4, 5), torch.ones(5, 4).T])
def test_a_gradient_that_is_sparse_in_every_dimension_gets_torchs_update(start, device):
    weights = [nn.Parameter(start.clone().to(device)) for _ in range(2)]
    for optimizer_class, weight in zip(
        (js.SparseAdam, torch.optim.SparseAdam), weights, strict=True
    ):
        optimizer = optimizer_class([weight], 0.1)
        for seed in range(3):
            weight.grad = torch.tensor(random_csr(seed, 4, 5).toarray(), device=device).to_sparse()
            optimizer.step()
    assert_close(*weights)


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
@pytest.mark.parametrize("max_norm", [0.5, 99])
def test_clipping_matches_torchs_on_dense_gradients(norm_type, max_norm):
    repeated = torch.sparse_coo_tensor([[2, 0, 2]], torch.randn(3, 2), (4, 2))
    ours, theirs = ([nn.Parameter(torch.ones(4, 2)) for _ in range(4)] for _ in "ab")
    for i, grad in enumerate([repeated, torch.randn(4, 2), torch.zeros(4, 2).to_sparse(1)]):
        ours[i].grad = grad.clone()
        theirs[i].grad = grad.to_dense().clone()
    norm = js.clip_grad_norm_(iter(ours), max_norm, norm_type)
    assert_close(norm, nn.utils.clip_grad_norm_(theirs, max_norm, norm_type))
    assert_close([p.grad.to_dense() for p in ours[:3]], [p.grad for p in theirs[:3]])


@pytest.mark.parametrize("layout", ["matrix", "coo", "csr", "scipy"])
@pytest.mark.parametrize("kind", [js.SparseLinear, js.SparseEmbeddingBag])
@pytest.mark.slow
def test_a_whole_step_runs_compiled(kind, layout):
    def step(model, optimizer, x):
        optimizer.zero_grad()
        hidden = model[0](x).tanh()
        scores = js.sampled_matmul(x, hidden, model[1].weight, sparse_grad=True)
        loss = js.losses.mse_loss(model[2](hidden), x) + scores.sum()
        loss.backward()
        js.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        return loss.detach()

    torch.compiler.reset()
    x = (X / 99).astype("float32")
    x = x if layout == "scipy" else js.select_rows(x, slice(None), layout=layout)
    model = nn.ModuleList([kind(30, 4), nn.Embedding(30, 4), nn.Linear(4, 30)])
    results = []
    for function in step, torch.compile(step, backend="aot_eager"):
        trained = copy.deepcopy(model)
        optimizer = js.SparseAdam(trained.parameters(), 0.1, weight_decay=0.1)
        results.append([[function(trained, optimizer, x) for _ in range(3)], trained.state_dict()])
    assert_close(*results)
