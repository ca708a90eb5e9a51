"""The FastAPI routes, one module for each API."""
