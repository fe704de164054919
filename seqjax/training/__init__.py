"""The one trainer: state, optimizers, the step and the loop."""
