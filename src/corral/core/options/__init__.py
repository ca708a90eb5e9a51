"""What a request may ask of generation, in groups. `Options` has them all."""

from corral.core.options.options import Options

__all__ = ["Options"]
