"""Tool calls. A format is data, from which both the grammar and the parser derive."""
