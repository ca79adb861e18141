"""The operations, a family to each folder. They take tensors, and know nothing of `CSRMatrix`."""
