"""The protocol code that several APIs share."""
