"""Tasks: how records are encoded, batched, scored and predicted."""
