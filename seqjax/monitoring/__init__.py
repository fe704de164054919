"""Following and checking runs from outside the trainer. None of it needs JAX."""
