"""Downloads from Hugging Face, and the store that keeps them and the conversions."""
