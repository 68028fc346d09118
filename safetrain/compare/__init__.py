"""`compare_precisions`: speed, memory and accuracy of a user's model in each precision."""

from .comparing import compare_precisions

__all__ = ["compare_precisions"]
