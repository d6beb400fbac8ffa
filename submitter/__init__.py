"""Run a graph of tasks on one machine or a cluster, with no head process.

The names in `__all__`, `submitter.engine`, `.stage`, `.hosts`, `.commands` and `.testing` are the public API.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api.pipeline import Pipeline
    from .api.run import Run
    from .errors import InputError, RunFailed, SchedulerError, StorageError, SubmitError
    from .store.status import NodeStatus, Status, TaskStatus

__all__ = [
    "InputError",
    "NodeStatus",
    "Pipeline",
    "Run",
    "RunFailed",
    "SchedulerError",
    "Status",
    "StorageError",
    "SubmitError",
    "TaskStatus",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Lazy, because every runner imports this package.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        if name in ("Pipeline", "Run") and (why := import_module(".errors", __name__).why_unsupported()):
            raise ImportError(why)
        module = {"Pipeline": "api.pipeline", "Run": "api.run"}.get(
            name, "store.status" if name.endswith("Status") else "errors"
        )
        return getattr(import_module(f".{module}", __name__), name)
