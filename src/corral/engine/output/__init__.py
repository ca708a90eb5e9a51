"""From a row of logits to what the caller gets."""
