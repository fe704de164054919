"""Sampling and beam search over a step function. Knows no model."""
