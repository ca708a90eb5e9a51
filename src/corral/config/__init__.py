"""Request options and model, engine and server settings, each declared once.

A declaration is a field of a `base.ConfigModel`. Flags, environment variables, the web UI's forms, docs/reference.md
and the typed keywords in `keywords.py` all derive from it, and its docstring is the help text that users see.
"""
