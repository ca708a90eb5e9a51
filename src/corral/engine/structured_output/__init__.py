"""Structured output: JSON schemas, regular expressions, choices and grammars, enforced as masks on the logits."""
