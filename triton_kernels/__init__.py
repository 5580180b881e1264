"""Fused Triton kernels on plain tensors."""
