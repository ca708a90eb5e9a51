"""Images in prompts: where their bytes come from, how they are decoded, and their embeddings."""
