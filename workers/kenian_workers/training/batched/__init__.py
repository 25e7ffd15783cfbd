"""Packs: several trials of one workload, trained as one batched model."""
