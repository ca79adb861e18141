"""`SparseAdam` and `clip_grad_norm_`, for models some of whose gradients are row-sparse."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from jitsparse._ops.adam import Constants, moment_dtype, update_rows
from jitsparse._runtime import memory
from jitsparse._runtime.backends import CPU
from jitsparse._runtime.tracing import uncompiled

#: What a state of torch's optimizers may bring along, and is then obeyed.
_INHERITED = {"maximize": False, "weight_decay": 0, "amsgrad": False}


class SparseAdam(torch.optim.Optimizer):
    """Adam for a whole model, some of whose gradients may be row-sparse.

    A row-sparse gradient gets the update of `torch.optim.SparseAdam`, which leaves all other rows
    and their moments alone. A dense one gets that of `torch.optim.Adam`. `load_state_dict` takes
    the state of either.

    Parameters
    ----------
    params, lr, betas, eps
        As for `torch.optim.Adam`.
    weight_decay : float
        Decoupled, as in `torch.optim.AdamW`. A row-sparse gradient decays only its own rows.
        A group that sets ``decoupled_weight_decay=False`` adds it to dense gradients, as Adam does.

    Examples
    --------
    >>> model = torch.nn.Sequential(js.SparseEmbeddingBag(1000, 8), torch.nn.Linear(8, 1))
    >>> optimizer, before = js.SparseAdam(model.parameters()), model[0].weight.clone()
    >>> model(torch.eye(2, 1000).to_sparse()).sum().backward()
    >>> optimizer.step()
    >>> (model[0].weight != before).any(1).sum()
    tensor(2)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        *,
        weight_decay: float = 0,
    ) -> None:
        if not (lr >= 0 and eps >= 0 and weight_decay >= 0):
            raise ValueError(
                f"lr, eps and weight_decay must not be negative; got {lr}, {eps} and {weight_decay}"
            )
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1; got {betas}")
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": True}
        super().__init__(params, _INHERITED | {"lr": lr, "betas": betas, "eps": eps} | decay)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Bring a loaded state, which may be that of one of torch's optimizers, into our form."""
        super().__setstate__(state)
        for group in self.param_groups:
            group.update(_INHERITED | group)
            group.setdefault("decoupled_weight_decay", not group["weight_decay"])
        for parameter, moments in self.state.items():
            for name, value in moments.items():
                if name == "step":
                    moments[name] = _step_count(value)
                else:
                    moments[name] = _new_moment(parameter).copy_(value)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state of a `SparseAdam`, or of torch's `Adam`, `AdamW` or `SparseAdam`."""
        super().load_state_dict(state_dict)  # which rounds the moments to their parameter's type
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for key, parameter in zip(keys, parameters, strict=True):
            for name, value in state_dict["state"].get(key, {}).items():
                if name != "step" and parameter.dtype is torch.float16:
                    self.state[parameter][name].copy_(value)

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update all parameters that have gradients, and return what `closure` does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:  # an error must not leave the model half updated
            for parameter in group["params"]:
                if parameter.grad is not None:
                    _check_gradient(group, parameter)
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        dense = []
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            if not self.state[parameter]:
                self._start_state(group, parameter)
            if parameter.grad.is_sparse:
                self._step_rows(group, parameter)
            else:
                dense.append(parameter)
        if dense:
            self._step_dense(group, dense)

    def _start_state(self, group: dict[str, Any], parameter: Tensor) -> None:
        state = self.state[parameter]
        state["step"] = _step_count(0)
        state["exp_avg"] = _new_moment(parameter)
        state["exp_avg_sq"] = _new_moment(parameter)
        if group["amsgrad"]:
            state["max_exp_avg_sq"] = _new_moment(parameter)

    def _step_rows(self, group: dict[str, Any], parameter: Tensor) -> None:
        state = self.state[parameter]
        step = state["step"].item() + 1
        lr = float(group["lr"])
        beta1, beta2 = map(float, group["betas"])
        constants = Constants(
            first_rate=1 - beta1,
            second_rate=1 - beta2,
            eps=group["eps"],
            step_size=lr * math.sqrt(1 - beta2**step) / (1 - beta1**step),
            sign=-1 if group["maximize"] else 1,
            decay=lr * group["weight_decay"],
        )
        assert parameter.grad is not None
        update_rows(parameter, state["exp_avg"], state["exp_avg_sq"], parameter.grad, constants)
        state["step"].fill_(step)

    def _step_dense(self, group: dict[str, Any], originals: list[Any]) -> None:
        states = [self.state[parameter] for parameter in originals]
        parameters = [_in_moment_dtype(parameter) for parameter in originals]
        grads = [_in_moment_dtype(parameter.grad) for parameter in originals]
        first_moments = [state["exp_avg"] for state in states]
        has_complex = any(parameter.is_complex() for parameter in parameters)
        # torch does not choose its fused kernel by itself. It needs one layout throughout.
        is_fused = not has_complex and all(map(_can_be_fused, parameters + grads + first_moments))
        for parameter, state in zip(parameters, states, strict=True):
            wanted = parameter.device if is_fused else CPU  # where each kernel keeps its count
            if state["step"].device != wanted:
                state["step"] = state["step"].to(wanted)
        adam(
            parameters,
            grads,
            first_moments,
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states if "max_exp_avg_sq" in state],
            [state["step"] for state in states],
            fused=is_fused or None,
            has_complex=has_complex,
            decoupled_weight_decay=group["decoupled_weight_decay"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("lr", "eps", *_INHERITED)},
        )
        for original, updated in zip(originals, parameters, strict=True):
            if updated is not original:
                original.copy_(updated)


def _can_be_fused(tensor: Tensor) -> bool:
    return (tensor.is_cpu or tensor.is_cuda) and tensor.is_contiguous()


def _check_gradient(group: dict[str, Any], parameter: Any) -> None:
    grad = parameter.grad
    if grad.layout is torch.strided:
        return
    if not (grad.is_sparse and grad.sparse_dim() and parameter.layout is torch.strided):
        raise ValueError(
            "SparseAdam takes dense and COO gradients of dense parameters, but "
            f"{_described(parameter)} has a {grad.layout} one"
        )
    if not parameter.is_floating_point():
        raise TypeError(
            f"sparse gradients must be real floats, but {_described(parameter)} is {grad.dtype}"
        )
    if group["amsgrad"]:
        raise ValueError(
            f"amsgrad needs dense gradients, but {_described(parameter)} has a sparse one; put it "
            "in a group without that"
        )


def _described(parameter: Tensor) -> str:
    return f"a parameter of shape {tuple(parameter.shape)}"


def _in_moment_dtype(tensor: Tensor) -> Tensor:
    dtype = moment_dtype(tensor.dtype)
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _step_count(step: float | Tensor) -> Tensor:
    return torch.tensor(float(step), dtype=torch.float32, device="cpu")


def _new_moment(parameter: Tensor) -> Tensor:
    """Return a moment. A large one lies in huge pages, where scattered rows are found sooner."""
    dtype = moment_dtype(parameter.dtype)
    is_large = parameter.is_cpu and parameter.nbytes >= memory.LARGE
    if is_large and parameter.is_floating_point() and parameter.is_contiguous():
        return memory.as_result(memory.zeros(tuple(parameter.shape), dtype))
    return torch.zeros_like(parameter, dtype=dtype)


@uncompiled
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Scale dense and sparse gradients in place, so that their joint norm is at most `max_norm`.

    It is `torch.nn.utils.clip_grad_norm_`, which takes only dense ones.

    Returns
    -------
    Tensor
        The norm before clipping.

    Examples
    --------
    >>> weight = torch.zeros(2, 2, requires_grad=True)
    >>> weight.grad = torch.tensor([[3.0, 4], [0, 0]]).to_sparse(1)
    >>> js.clip_grad_norm_(weight, 1), weight.grad.values()
    (tensor(5.), tensor([[0.6000, 0.8000]]))
    """
    if not float(max_norm) >= 0:
        raise ValueError(f"max_norm must not be negative; got {max_norm}")
    arrays = []  # the stored elements of each gradient
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is None:
            continue
        if parameter.grad.is_sparse:  # repeats must be summed before they are measured
            parameter.grad = parameter.grad.coalesce()
        grad = parameter.grad
        arrays.append(grad if grad.layout is torch.strided else grad.values())
    norm = torch.nn.utils.get_total_norm([array for array in arrays if array.numel()], norm_type)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1)
    for array in arrays:
        array.mul_(scale.to(array.device))
    return norm
