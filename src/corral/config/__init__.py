"""Request options and model, engine and server settings, each declared once."""
