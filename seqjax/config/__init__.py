"""Settings: a ConfigDict outside, frozen dataclasses inside."""
