"""What Actions need and workers offer, as Dask resources.

Versions are resources too, such as "numpy==2.3.1" and the code digest of each of htpflow's modules. So the
scheduler gives an Action only to a worker that has the software that its key names.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from htpflow.engine.action import Action
from htpflow.engine.code import PACKAGE, code_digest, is_ours, package_modules
from htpflow.engine.execution.admission import WORKER_BYTES
from htpflow.engine.identity import NOT_INSTALLED, installed
from htpflow.text import byte_size

Resources = Mapping[str, float]
Offers = Mapping[str, Resources]

MEMORY = "memory"
_CODE = "htpflow-source"
_PLENTY = 1_000_000


def offered(
    memory_bytes: float, toolchains: Iterable[str], devices: Iterable[str], tools: Mapping[str, str]
) -> Resources:
    """A worker's resources.

    `tools` are those that are not Python distributions. A device serves one Action at a time.
    """
    code = {module: code_digest(module) for module in package_modules()}
    lasting = [*_versions({**installed(), **tools, **code}), *(f"toolchain:{name}" for name in toolchains)]
    attached = Counter(f"device:{name}" for name in devices)
    return {MEMORY: int(memory_bytes), **dict.fromkeys(lasting, _PLENTY), **attached}


def wanted(action: Action) -> Resources:
    tools = {name: version for name, version in action.tools.items() if is_declared(name, version)}
    code = {module: digest for module, digest in action.code.items() if is_ours(module)}
    return {
        **dict.fromkeys([*_versions(tools | code), *action.needs], 1),
        MEMORY: WORKER_BYTES + action.memory_bytes,
    }


def is_declared(tool: str, version: str) -> bool:
    """Whether a worker declares this tool when it starts.

    It checks the others, such as an SDK's files, per Action.
    """
    return "/" not in tool and version != NOT_INSTALLED


def mismatch(want: Resources, offer: Resources) -> str | None:
    """How a worker's software differs, as a phrase that follows its name in a message."""
    if not (lacking := [name for name in want if "==" in name and name not in offer]):
        return None
    theirs = dict(name.split("==", 1) for name in offer if "==" in name)
    if _CODE not in theirs:
        return "was not started with `htpflow worker`"
    for tool, version in (name.split("==", 1) for name in lacking):
        if tool == _CODE or tool.startswith(f"{PACKAGE}."):
            return "runs other htpflow code"
        if tool in theirs:
            return f"has {tool} {theirs[tool]}, not {version}"
    return None


def shortfall(want: Resources, offer: Resources) -> str | None:
    """Why a worker can never take an Action, as a phrase that follows its name in a message."""
    if different := mismatch(want, offer):
        return different
    for name, amount in want.items():
        if offer.get(name, 0) < amount:
            if name == MEMORY:
                return f"has {byte_size(offer.get(name, 0))} of memory, not {byte_size(amount)} (--memory)"
            if name.startswith("device:"):
                return f"was not started with --device {name.removeprefix('device:')}"
            return f"lacks {name}"
    return None


def _versions(tools: Mapping[str, str]) -> list[str]:
    protocol = {_CODE: code_digest("htpflow.engine.cluster.service")}
    return [f"{name}=={version}" for name, version in {**protocol, **tools}.items()]
