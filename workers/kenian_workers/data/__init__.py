"""Readers of public data sets and of uploads, and the splitting and scaling that they share."""
