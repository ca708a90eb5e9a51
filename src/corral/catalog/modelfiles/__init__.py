"""Reads model files in place: LocalAI's YAML, which is Corral's own format too, KoboldCpp's and Ollama's.

documents.py parses a file into `ConfigEntry` values. The module of each format translates those for the
`ConfigBuilder` in builder.py, which validates them as settings and request defaults.
"""
