"""Symmetric matrices that are known only through their products with vectors."""
