"""The layers and the optimizer, against torch's own."""

import copy
import io

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import jitsparse as js
from tests.support import FLOATS, ROOT, A

STORED = ROOT / "tests" / "stored"


class TorchBag(nn.EmbeddingBag):
    def forward(self, x):
        return super().forward(x.indices, x.indptr[:-1], x.values)


def batch(step, device="cpu", dtype=torch.float64):
    X = sp.random_array((6, 300), density=0.03 if step != 3 else 0, rng=step)
    return js.as_csr(X, dtype=dtype, device=device)


def models(device="cpu", sparse=True, dtype=torch.float64):
    """Return our model and torch's, drawn from the same seed."""
    both = []
    for kind, options in (js.SparseEmbeddingBag, {}), (TorchBag, {"mode": "sum"}):
        torch.manual_seed(0)
        layers = kind(300, 9, sparse=sparse, **options), nn.Tanh(), nn.Linear(9, 2)
        both.append(nn.Sequential(*layers).to(device, dtype))
    assert_close(*(model.state_dict() for model in both), rtol=0, atol=0)
    return both


def train(model, optimizers, steps, accumulated=1, schedulers=()):
    weight = model[0].weight
    for step in steps:
        model.zero_grad()
        for part in range(accumulated):
            model(batch(step + 100 * part, weight.device, weight.dtype)).square().sum().backward()
        for stepper in *optimizers, *schedulers:
            stepper.step()
    return model.state_dict()


def torch_adams(model, **options):
    first = model[0].parameters()
    rest = model[2].parameters()
    return [optim.SparseAdam(first, 0.1, **options), optim.Adam(rest, 0.1, **options)]


OPTIMIZERS = {
    "SGD": lambda model: [optim.SGD(model.parameters(), 0.01, momentum=0.5)],
    "Adagrad": lambda model: [optim.Adagrad(model.parameters(), 0.1)],
    "SparseAdam": torch_adams,
}


@pytest.mark.parametrize("accumulated", [1, 3])
@pytest.mark.parametrize("name", [*OPTIMIZERS, "ours"])
def test_twenty_steps_match_torch(name, accumulated, device, threads):
    ours, theirs = models(device)
    make = OPTIMIZERS.get(name, torch_adams)
    optimizers = [js.SparseAdam(ours.parameters(), 0.1)] if name == "ours" else make(ours)
    expected = train(theirs, make(theirs), range(20), accumulated)
    assert_close(train(ours, optimizers, range(20), accumulated), expected)


@pytest.mark.parametrize("sparse", [False, True])
def test_twenty_steps_under_autocast_match_torch(sparse):
    with torch.autocast("cpu", cache_enabled=False):
        results = [
            train(model, [optim.SGD(model.parameters(), 0.01)], range(20))
            for model in models(sparse=sparse, dtype=torch.float32)
        ]
    assert_close(*results, rtol=1e-2, atol=1e-3)


def test_dense_gradients_get_adams_update(device):
    ours, theirs = models(device, sparse=False)
    expected = train(theirs, [optim.Adam(theirs.parameters(), 0.1)], range(20))
    assert_close(train(ours, [js.SparseAdam(ours.parameters(), 0.1)], range(20)), expected)


@pytest.mark.parametrize("kind", ["matrix", "coo", "csr", "csc", "scipy", "vector"])
def test_the_gradient_is_coalesced_and_holds_the_touched_rows(kind, device):
    if (kind, device.type) == ("scipy", "cuda"):
        pytest.skip("SciPy matrices live on the host")
    x = batch(0, device)
    layer = models(device)[0][0]
    array = x.to_dense()[0] if kind == "vector" else x.to_dense()
    sparse = {
        "matrix": lambda: x,
        "csr": array.to_sparse_csr,
        "csc": array.to_sparse_csc,
        "scipy": x.to_scipy,
    }.get(kind, array.to_sparse)()
    (expected,) = torch.autograd.grad((array @ layer.weight).square().sum(), layer.weight)
    layer(sparse).square().sum().backward()
    grad = layer.weight.grad
    assert grad.is_coalesced()
    assert grad.sparse_dim() == 1
    assert grad.indices()[0].tolist() == array.view(-1, 300).any(0).nonzero()[:, 0].tolist()
    assert_close(grad.to_dense(), expected)


def test_unsorted_rows_get_torchs_gradients_for_values_and_weight(device):
    layer = models(device)[0][0]
    values = torch.rand(4, device=device).double().requires_grad_()
    indptr, indices = (torch.tensor(a, device=device) for a in ([0, 3, 4], [299, 2, 299, 2]))
    x = torch.sparse_csr_tensor(indptr, indices, values, (2, 300), check_invariants=False)
    expected = nn.functional.embedding_bag(
        indices, layer.weight, indptr[:-1], mode="sum", per_sample_weights=values
    )
    ours, theirs = (
        torch.autograd.grad(y.square().sum(), (values, layer.weight)) for y in (layer(x), expected)
    )
    assert_close([grad.to_dense() for grad in ours], list(theirs))


@pytest.mark.parametrize("sparse", [True, False])
def test_a_bag_starts_from_pretrained_vectors(sparse, device):
    vectors = torch.randn(300, 9, dtype=torch.float64).to(device)
    x = batch(0, device)
    assert not js.SparseEmbeddingBag.from_pretrained(vectors).weight.requires_grad
    ours = js.SparseEmbeddingBag.from_pretrained(vectors, freeze=False, sparse=sparse)
    theirs = TorchBag.from_pretrained(vectors, freeze=False, mode="sum")
    assert ours.weight.data_ptr() == vectors.data_ptr()
    assert_close(ours(x), theirs(x))
    for layer in ours, theirs:
        layer(x).square().sum().backward()
    assert ours.weight.grad.is_sparse == sparse
    assert_close(ours.weight.grad.to_dense(), theirs.weight.grad)
    with pytest.raises(ValueError, match=r"2 dimensions; got \(9,\)"):
        js.SparseEmbeddingBag.from_pretrained(vectors[0])


def test_the_gradient_costs_nothing_for_untouched_columns():
    layer = js.SparseEmbeddingBag(1, 4)
    layer.weight = nn.Parameter(torch.from_numpy(np.zeros((2**28, 4), np.float32)))
    layer(sp.csr_array((np.float32([2, 3]), [5, 2**28 - 1], [0, 2]), (1, 2**28))).sum().backward()
    assert layer.weight.grad.values().tolist() == [[2] * 4, [3] * 4]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_repeated_rows_get_torchs_update_in_any_type_and_layout(dtype, device, threads):
    start = torch.randn(7, 30, device=device).to(dtype).T
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.double().contiguous())
    plain = nn.Parameter(start.contiguous())
    optimizers = (
        js.SparseAdam([ours, plain], 0.1, eps=1e-3),
        optim.SparseAdam([theirs], 0.1, eps=1e-3),
    )
    for step in range(3):
        rows = torch.tensor([step, 9, 29, 9], device=device)
        for weight in ours, plain, theirs:
            weight.grad = None
            nn.functional.embedding(rows, weight, sparse=True).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    tolerance = 8 * torch.finfo(dtype).eps
    assert_close([ours, plain], [theirs.to(dtype)] * 2, rtol=tolerance, atol=tolerance)


def test_groups_schedulers_and_a_saved_state_work_as_in_torch():
    def make(model):
        groups = [{"params": model[0].parameters(), "lr": 0.3, "betas": (0.5, 0.9)}]
        optimizer = js.SparseAdam([*groups, {"params": model[2].parameters(), "weight_decay": 0.1}])
        return optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    ours, theirs = models()
    file = io.BytesIO()
    references = [
        optim.SparseAdam(theirs[0].parameters(), 0.3, (0.5, 0.9)),
        optim.AdamW(theirs[2].parameters(), weight_decay=0.1),
    ]
    schedulers = [optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in references]
    expected = train(theirs, references, range(20), schedulers=schedulers)
    optimizer, scheduler = make(ours)
    train(ours, [optimizer], range(10), schedulers=[scheduler])
    torch.save(optimizer.state_dict(), file)
    optimizer, scheduler = make(ours)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_close(train(ours, [optimizer], range(10, 20), schedulers=[scheduler]), expected)


@pytest.mark.parametrize(
    ("sparse", "make"),
    [
        (True, lambda weights: optim.SparseAdam(weights, 0.1, maximize=True)),
        (False, lambda weights: optim.Adam(weights, 0.1, fused=True)),
        (False, lambda weights: optim.AdamW(weights, 0.1, amsgrad=True)),
    ],
)
def test_training_goes_on_from_the_state_of_torchs_optimizers(sparse, make):
    ours, theirs = models(sparse=sparse)
    reference = make(theirs[0].parameters())
    optimizer = js.SparseAdam(ours[0].parameters())
    ours.load_state_dict(train(theirs, [reference], range(10)))
    optimizer.load_state_dict(reference.state_dict())
    assert_close(train(ours, [optimizer], range(10, 20)), train(theirs, [reference], range(10, 20)))


def test_bad_input_names_both_sides_and_changes_nothing():
    for layer in js.SparseEmbeddingBag(5, 2), js.SparseLinear(5, 2):
        with pytest.raises(ValueError, match=f"3 columns, but {type(layer).__name__} takes 5"):
            layer(js.as_csr(A))
    with pytest.raises(TypeError, match="sparse batch"):
        js.SparseEmbeddingBag(5, 2)(torch.tensor([[1, 2]]))
    good, bad = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.zeros(3, 3))
    good.grad = torch.ones(3)
    bad.grad = torch.eye(3).to_sparse()
    with pytest.raises(ValueError, match=r"amsgrad.*\(3, 3\)"):
        js.SparseAdam([{"params": [good, bad], "amsgrad": True}]).step()
    assert good.tolist() == [0, 0, 0]
    bad.grad = torch.sparse_coo_tensor([[3]], torch.ones(1, 3), (3, 3), check_invariants=False)
    with pytest.raises(ValueError, match="row index 3"):
        js.SparseAdam([bad]).step()
    with pytest.raises(ValueError, match="weight_decay"):
        js.SparseAdam([bad], weight_decay=-1)
    with pytest.raises(ValueError, match="betas"):
        js.SparseAdam([good], betas=(0.9, 1))


def test_a_step_between_forward_and_backward_is_noticed():
    layer = models()[0][0]
    layer(batch(0)).sum().backward()
    loss = layer.weight.square().sum()
    js.SparseAdam(layer.parameters()).step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("sparse", [False, True])
def test_the_bag_compiles(sparse):
    torch.compiler.reset()
    model = models(sparse=sparse)[0]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=not sparse)
    assert_close(
        *(torch.autograd.grad(f(batch(0)).sum(), model[0].weight) for f in (compiled, model))
    )


def fit(layer, optimizer, steps):
    x = js.as_csr(A) if isinstance(layer, js.SparseLinear) else torch.tensor(A.toarray())

    def closure():
        optimizer.zero_grad()
        loss = layer(x).square().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return layer.state_dict()


def fused(kind, seed=0):
    torch.manual_seed(seed)
    layer = kind(3, 2)
    return layer, optim.Adam(layer.parameters(), 0.1, fused=True)


@pytest.mark.parametrize("kinds", [(nn.Linear, js.SparseLinear), (js.SparseLinear, nn.Linear)])
def test_fused_adam_goes_on_in_the_other_layer(kinds):
    saved, loaded = fused(kinds[0]), fused(kinds[1], seed=1)
    fit(*saved, 3)
    for source, target in zip(saved, loaded, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert_close(fit(*loaded, 5), fit(*fused(nn.Linear), 8))


@pytest.mark.parametrize("way", ["state_dict", "assign", "pickle"])
def test_a_checkpoint_of_release_0_1_goes_on_training(way):
    stored = torch.load(STORED / "linear1.pt")
    layer = js.SparseLinear(3, 2)
    assert not stored["optimizer"]["state"][0]["exp_avg"].is_contiguous()
    if way == "pickle":
        layer = torch.load(STORED / "objects1.pt", weights_only=False)["layer"]
    else:
        layer.load_state_dict(stored["model"], assign=way == "assign")
    optimizer = optim.Adam(layer.parameters(), fused=True)
    optimizer.load_state_dict(stored["optimizer"])
    assert layer.weight.is_contiguous()
    assert_close(fit(layer, optimizer, 5), fit(*fused(nn.Linear), 8))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer,
        parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 2),
    ],
)
def test_lbfgs_and_reparametrisations_match_torch(change):
    layers = [change(fused(kind)[0]) for kind in (js.SparseLinear, nn.Linear)]
    results = [fit(layer, optim.LBFGS(layer.parameters(), 0.1, 3), 2) for layer in layers]
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_layer_works_with_safetensors_torchscript_and_vmap(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    layer = js.SparseLinear(3, 2)
    x = torch.tensor(A.toarray())
    safetensors.save_file(layer.state_dict(), tmp_path / "layer")
    assert_close(safetensors.load_file(tmp_path / "layer"), layer.state_dict())
    assert_close(torch.jit.script(layer)(x), layer(x))
    for name, shape in ("bias", (4, 2)), ("weight", (4, 2, 3)):
        members = {name: torch.randn(shape)}
        apply = torch.func.vmap(lambda p, x: torch.func.functional_call(layer, p, (x,)), (0, None))
        assert_close(apply(members, js.as_csr(A)), apply(members, x))


@pytest.mark.parametrize("density", [0.001, 0.05, 0.5])
def test_the_linear_gradient_has_the_weights_layout_at_any_density(density, device, threads):
    x = js.as_csr(sp.random_array((40, 3000), density=density, rng=0), device=device)
    layer = js.SparseLinear(3000, 60, device=device, dtype=torch.float64)
    results = layer(x), layer(x.to_dense())
    grads = [torch.autograd.grad(y.square().sum(), layer.weight)[0] for y in results]
    assert_close(*results)
    assert_close(*grads, check_stride=True)


@pytest.mark.parametrize("density", [0.005, 0.9])
def test_a_linear_layer_gives_the_same_as_on_dense_input(density, device):
    torch.manual_seed(0)
    layer = js.SparseLinear(300, 40, device=device)
    x = js.as_csr(sp.random_array((6, 300), density=density, rng=0, dtype="f"), device=device)
    x = x.with_values(x.values.clone().requires_grad_())
    leaves = [x.values, *layer.parameters()]
    results = (layer(x), layer(x.to_dense()))
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result.square().sum(), leaves) for result in results))
    with pytest.raises(TypeError, match="one floating type"):
        layer(x.double())


@pytest.mark.parametrize("n_outputs", [8, 64])
def test_a_weight_that_no_entry_meets_does_not_count(n_outputs, device):
    weight = torch.tensor([1, 1, -torch.inf], device=device).repeat(n_outputs, 1)
    matrix = js.as_csr(torch.tensor([[1.0, 2, 0]]), device=device)
    assert torch.nn.functional.linear(matrix, weight).tolist() == [[3] * n_outputs]
