"""What LocalAI adds to OpenAI's API."""
