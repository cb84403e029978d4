"""The Triton kernels. Each file opens with its method."""
