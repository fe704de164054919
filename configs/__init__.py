"""Presets, one per file. The preset gpt2-124m is the file gpt2_124m.py."""
