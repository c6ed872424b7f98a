"""Moves CUDA tensors to and from the host, slice by slice, without stalling the GPU."""
