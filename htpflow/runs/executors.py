"""Where a run's Actions are executed."""

from collections.abc import Sequence

from htpflow.engine.executor import Executor, LocalExecutor
from htpflow.engine.store import Store
from htpflow.spec.pipeline import Pipeline

_PRELOAD = ("numpy", "htpflow.graph.tensors", "onnxruntime")


def executor_for(store: Store, pipelines: Sequence[Pipeline], scheduler: str | None = None) -> Executor:
    """Starts nothing, and imports nothing slow, until an Action needs it."""
    return LocalExecutor(store, _PRELOAD)
