"""From a caller's frame to the pixels that a model takes."""
