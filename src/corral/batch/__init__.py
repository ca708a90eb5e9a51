"""Offline batch inference: `run_batch` answers a JSONL file of requests in OpenAI's batch format."""

from corral.batch.run import BatchResult, run_batch

__all__ = ["BatchResult", "run_batch"]
