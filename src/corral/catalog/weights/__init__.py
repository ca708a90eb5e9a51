"""Reads what a model's weights say about it from their headers, without loading them."""
