"""Compiles a Go `text/template` into Jinja macros.

`lexer` cuts the template into text and actions, `compiler` translates blocks and variables, and `pipeline` translates
each expression with the help of `functions`.
"""

from corral.catalog.templates.go.compiler import failing, macro
from corral.catalog.templates.go.functions import MACROS, literal
from corral.catalog.templates.go.lexer import GoTemplate

__all__ = ["MACROS", "GoTemplate", "failing", "literal", "macro"]
