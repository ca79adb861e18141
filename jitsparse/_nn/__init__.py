"""Layers that take sparse batches, and their optimizer."""

from jitsparse._nn.layers import SparseEmbeddingBag, SparseLinear
from jitsparse._nn.optimizing import SparseAdam, clip_grad_norm_

__all__ = ["SparseAdam", "SparseEmbeddingBag", "SparseLinear", "clip_grad_norm_"]
