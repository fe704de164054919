"""Launchers that start seqjax on many hosts. Nothing here imports JAX."""
