"""Frames in and results out: sources, sinks, and the serving loop between them."""
