"""The decoder's kernels. Each `bind_*` takes checked, contiguous tensors and returns a launch."""
