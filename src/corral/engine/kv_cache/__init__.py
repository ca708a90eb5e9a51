"""The books of the KV pool: which cells each lane holds, and where it can resume."""
