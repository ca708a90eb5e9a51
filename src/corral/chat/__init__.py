"""Chat templates, tool calls and reasoning.

`input_processor` turns messages into prompt tokens, and `output_parser` turns a reply's text into reasoning, an answer
and tool calls.
"""
