"""Worker processes: one for each loaded model, so that a crash or an unload concerns that model alone."""
