"""Methods from the literature, one a file."""
