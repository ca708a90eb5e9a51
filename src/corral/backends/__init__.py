"""The backends that run a model in a worker process: llama.cpp, transformers, and external gRPC programs.

`registry` chooses one, and `base` is the interface that they share.
"""
