"""Translates a GBNF grammar, as llama.cpp reads it, to llguidance's Lark syntax.

llguidance 1.9 has a translator too. That one knows no tokens, garbles escapes and rule names, lets `.` miss a newline,
and leaves the root to a greedy lexer, under which `[a-z]+ "s"` can never end.
"""

from corral.engine.structured_output.gbnf.translator import lark_literal, to_lark

__all__ = ["lark_literal", "to_lark"]
