"""The fused update for GPUs, in Triton and in CUDA."""
