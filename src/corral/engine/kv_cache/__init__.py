"""The KV cache's bookkeeping: which tokens each slot holds, where it can resume, and what is offloaded.

Start at `prefix_cache`. Nothing here calls a backend: the changes are queued as `ops` for the model runner.
"""
