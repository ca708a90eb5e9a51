"""What a model's weights say about it, read from their headers."""
