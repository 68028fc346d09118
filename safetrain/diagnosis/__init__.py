"""Traces a failed pass to the op, line and cause of its fault."""
