"""From an image in a message to its cells in the prompt."""
