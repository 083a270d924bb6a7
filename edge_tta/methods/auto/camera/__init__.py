"""What a fixed camera's own earlier frames can undo: sensor noise, and a veil of fog or dusk.

One view teaches a network next to nothing, since its statistics cannot be told from its content. But the view itself
has been seen before, so the picture is restored instead. Where nothing is plainly wrong it is left as it is.
"""

from .restorer import BYTES_PER_VALUE, Restorer

__all__ = ["BYTES_PER_VALUE", "Restorer"]
