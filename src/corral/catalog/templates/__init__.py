"""Other programs' prompt formats, as the Jinja that workers run."""
