"""Trace estimators that need nothing but products with the matrix."""
