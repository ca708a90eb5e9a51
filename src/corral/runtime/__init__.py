"""Runs each loaded model in a worker process of its own, so that a crash or an unload concerns that model alone.

In the parent, `resolver` turns a name into files and settings, `supervisor` is the local `transport`, and
`model_scheduler` decides which models are loaded. `worker_handle` is the parent's end of one worker, `ipc` has the
messages on the pipe, and `worker` is the process at the other end.
"""
