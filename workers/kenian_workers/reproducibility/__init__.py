"""Seeding, deterministic kernels, hashes and input recording, for reproducible trials."""
