"""One loaded model: what to compute next, and what its logits mean for each request."""
