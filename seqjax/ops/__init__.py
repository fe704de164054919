"""Kernels without parameters, chosen per backend."""
