"""Where idle prefixes go when they leave the pool: to RAM, and then to disk."""
