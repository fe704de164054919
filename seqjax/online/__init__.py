"""Training on each pass of a growing folder of days, as a chain of ordinary runs."""
