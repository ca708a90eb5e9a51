"""Plain data shared by every layer: requests, events, settings and errors."""
