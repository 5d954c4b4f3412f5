"""Maps work units over threads or a cluster, and gives the results back in index order."""

from quantkit.execution.executors import Executor, Inline, Threads
from quantkit.execution.machine import available_cores, available_memory, resolve_threads
from quantkit.execution.merging import merge_into

__all__ = ["Executor", "Inline", "Threads", "available_cores", "available_memory", "merge_into", "resolve_threads"]
