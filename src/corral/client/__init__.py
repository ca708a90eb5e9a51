"""The public Python API. Every front door goes through it."""
