"""What the SDK's Actions share: a tool runs in a folder of its own under scratch/, on the Action's inputs."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from htpflow.toolchains.sdk.host import Host, Outcome
from htpflow.toolchains.sdk.installation import find_sdk
from htpflow.toolchains.sdk.invocation import Invocation
from htpflow.toolchains.sdk.mapping import node_finder

SCRATCH = Path("scratch")
NAMES = "names.json"

# An Invocation and an Installation's `location`, as they reach an Action.
Call = Mapping[str, Any]
Location = Mapping[str, Any]


def host_at(sdk: Location) -> Host:
    return Host(find_sdk(**sdk))


def given_files() -> dict[str, Path]:
    """The Action's inputs. Call it before writing any output."""
    paths = (path for path in Path().rglob("*") if path.is_file() and SCRATCH not in path.parents)
    return {path.as_posix(): path for path in sorted(paths)}


def run_here(call: Call, sdk: Location) -> Outcome:
    return host_at(sdk).run(Invocation(**call), SCRATCH / "tool", given_files())


def node_finder_of(*graphs: str) -> Callable[[str], str]:
    """Either toolchain's quantize stage leaves a names.json."""
    tables = (json.loads(Path(graph, NAMES).read_bytes())["ops"] for graph in graphs)
    return node_finder({op: node for table in tables for op, node in table.items()})
