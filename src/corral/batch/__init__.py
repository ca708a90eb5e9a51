"""Offline batch inference: `run_table` answers the rows of a table, and `run_batch` a file in OpenAI's batch format."""

from corral.batch.run import BatchResult, run_batch
from corral.batch.table_run import run_table

__all__ = ["BatchResult", "run_batch", "run_table"]
