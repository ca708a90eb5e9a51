"""What a server's log holds."""

from typing import Literal

from corral.config.base import ConfigModel


class LogConfig(ConfigModel):
    log_format: Literal["text", "json"] = "text"
    """With json, every line is an object."""

    log_requests: bool = True
    """Log a line for each request."""

    log_prompts: bool = False
    """Add each request's prompts to its line, and the words of its error, which may quote them."""
