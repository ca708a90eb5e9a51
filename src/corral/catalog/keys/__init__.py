"""The keys of a model file, from its text to checked settings, whatever its format."""
