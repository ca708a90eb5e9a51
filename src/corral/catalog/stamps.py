"""Moved to core."""

from corral.core.stamps import cache_key

__all__ = ["cache_key"]
