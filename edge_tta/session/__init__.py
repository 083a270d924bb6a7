"""An adapter: what the process shares, what belongs to a camera, and what is saved."""
