"""How large a model's window, pool and buffers are, and whether they fit."""
