"""Tool calls. A format (`formats`) is data, from which both the grammar and the argument parser are derived."""
