"""Deciding when a run validates, stops and ends."""
