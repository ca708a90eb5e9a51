"""Schemas, patterns and grammars, as masks on the logits."""
