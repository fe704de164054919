"""Text generation over a step function. Knows no model."""
