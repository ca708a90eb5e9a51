"""A prompt as the engine takes it, and how too long a one is cut."""
