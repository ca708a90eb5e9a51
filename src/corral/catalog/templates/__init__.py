"""Compiles LocalAI's and Ollama's Go prompt templates into the Jinja that workers render."""
