"""Downloads from Hugging Face, and the model store that keeps downloaded and converted models."""
