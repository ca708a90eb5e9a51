"""OpenAI's batch files, run from disk to disk."""

from corral.batch.run import BatchResult, run_batch

__all__ = ["BatchResult", "run_batch"]
