"""Finding the values from which a torch CSR or CSC tensor was built, in autograd's graph.

The backward of `torch.sparse_csr_tensor` allocates rows × columns, and miscounts repeated columns.
A product avoids it by differentiating the values that the constructor saved. Of all that is in this
folder, this is the likeliest to break. Gradients then pass through torch's own backward.
"""

import warnings
from typing import Any

from torch import Tensor

from jitsparse._compat import find

#: The most elements that torch's own backward may allocate, where avoiding it has a cost.
LARGEST_DENSE_GRADIENT = 1 << 26

_active_unpack_hooks = find("torch._C._autograd:_top_saved_tensors_default_hooks")


def values_as_given(sparse: Tensor) -> Tensor | None:
    """Return the tensor that `sparse` was built from, or None if gradients must not skip to it."""
    try:
        return _saved_values(sparse)
    except AttributeError:  # torch has renamed something
        return None
    except RuntimeError:  # the values were freed or changed, and torch's backward will say so
        return None


def _saved_values(sparse: Tensor) -> Tensor | None:
    node: Any = sparse.grad_fn
    if not type(node).__name__.startswith("SparseCompressedTensorBackward"):
        return None
    if sparse.retains_grad or sparse._backward_hooks:  # the user wants to see its own gradient
        return None
    if not _is_saved_through_hooks(node):
        return node._saved_values

    # Under `checkpoint`, asking for a saved tensor runs the whole segment once more.
    values_node, _ = node.next_functions[0]
    if hasattr(values_node, "variable"):  # a leaf can be had without asking
        return values_node.variable
    if sparse.numel() <= LARGEST_DENSE_GRADIENT:
        return None
    warnings.warn(
        "a large sparse tensor built inside a checkpoint makes it recompute once more; build the "
        "operand with CSRMatrix.with_values instead",
        stacklevel=2,
    )
    return node._saved_values


def _is_saved_through_hooks(node: Any) -> bool:
    saved = node._raw_saved_values
    if hasattr(saved, "unpack_hook"):
        return saved.unpack_hook is not None
    # torch 2.8 tells only whether any hooks are active now.
    return _active_unpack_hooks is None or _active_unpack_hooks(True) is not None
