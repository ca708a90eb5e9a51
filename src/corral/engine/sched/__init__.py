"""Continuous batching: which sequences run in each step, and how many tokens each computes.

Start at `scheduler`. `chunked_prefill` chooses each step's token budget, with the predictions of `cost_model`.
"""
