"""The hot operations: each has a plain PyTorch form beside its Triton kernels."""
