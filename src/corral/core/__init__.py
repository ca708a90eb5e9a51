"""The plain data and small tools that every layer shares: requests, events, errors, model info and statistics."""
