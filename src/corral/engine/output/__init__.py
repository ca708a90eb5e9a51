"""Output processing: turns a reply's tokens into the deltas that the caller gets. Start at `detokenizer.py`."""
