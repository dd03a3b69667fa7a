"""What passes between a run and a worker. It travels as JSON, which Dask does not look into."""

import json
from dataclasses import asdict, dataclass, field

from htpflow.engine.action import Action, File, Json


@dataclass(frozen=True)
class Request:
    """`cache` is the shared cache's URL, unless that holds credentials."""

    action: Action
    force: bool
    cache: str | None

    def encode(self) -> str:
        action = self.action
        fields = {
            "function": action.function,
            "inputs": {name: file.to_json() for name, file in action.inputs.items()},
            **{name: dict(getattr(action, name)) for name in ("params", "tools", "extras")},
            **{name: getattr(action, name) for name in ("memo", "memory_bytes", "needs")},
        }
        return json.dumps([fields, self.force, self.cache])

    @classmethod
    def decode(cls, text: str) -> "Request":
        fields, force, cache = json.loads(text)
        inputs = {name: File(**file) for name, file in fields["inputs"].items()}
        return cls(Action(**fields | {"inputs": inputs, "needs": tuple(fields["needs"])}), force, cache)


@dataclass(frozen=True)
class Reply:
    """One of `record`, `error` and `lost` is set.

    Attributes:
        lost: The digests of the inputs that the worker could not get from the shared cache.
        log: The end of what the tool printed. It comes this way because the shared cache keeps no logs.
    """

    worker: str
    record: Json = None
    error: str | None = None
    bad_input: bool = False
    lost: list[str] = field(default_factory=list)
    ran: bool = True
    log: str = ""

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> "Reply":
        return cls(**json.loads(text))
