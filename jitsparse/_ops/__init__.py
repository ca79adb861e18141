"""The operations. Each folder holds one contract, its CPU kernels and its CUDA kernels."""
