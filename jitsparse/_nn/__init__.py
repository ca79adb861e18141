"""Layers that take sparse batches, and their optimizer."""

from jitsparse._nn.adam import SparseAdam
from jitsparse._nn.clipping import clip_grad_norm_
from jitsparse._nn.embedding import SparseEmbeddingBag
from jitsparse._nn.linear import SparseLinear

__all__ = ["SparseAdam", "SparseEmbeddingBag", "SparseLinear", "clip_grad_norm_"]
