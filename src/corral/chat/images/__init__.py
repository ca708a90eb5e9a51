"""Images in prompts: `load` gets their bytes, `processor` makes their tokens, and `encoder` their embeddings."""
