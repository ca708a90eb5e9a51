"""Checked wrappers around libllama.

libllama aborts the process on a bad argument, so no other package imports the `llama_cpp` binding.
"""
