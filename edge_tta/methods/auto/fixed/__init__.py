"""A fixed camera is its own teacher: it has seen the same view when that was clear, and its answers then were good."""

from .camera import FixedCamera
from .course import Course
from .view import ClearView

__all__ = ["ClearView", "Course", "FixedCamera"]
