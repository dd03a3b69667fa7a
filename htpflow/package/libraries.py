"""libraries.json, and the libraries themselves when an SDK can supply them."""

import os
from pathlib import Path

from htpflow.engine.action import Json
from htpflow.errors import InputError
from htpflow.package.graphs import Artifact, Choice
from htpflow.spec.pipeline import Pipeline
from htpflow.toolchains.names import SHARED_LIBRARIES, arch_libraries
from htpflow.toolchains.sdk.installation import ROOT_VARIABLES, Installation, release, sdk_for
from htpflow.toolchains.sdk.on_device import ANDROID


def libraries(choice: Choice, artifact: Artifact) -> tuple[Json, dict[str, Path], str]:
    """The list, the files to copy by their name in the package, and a note that says which of them came."""
    arches = sorted({target.soc.arch for target in choice.targets})
    oldest = ".".join(map(str, release(artifact.compiler)))
    listed = {
        "schema": 1,
        "min_qnn": oldest,
        "shared": list(SHARED_LIBRARIES),
        "by_arch": {
            f"v{arch}": {
                "socs": [target.soc.name for target in choice.targets if target.soc.arch == arch],
                "libraries": arch_libraries(arch),
            }
            for arch in arches
        },
        "copied_from_sdk": None,
    }
    try:
        sdk = _sdk(choice.pipeline)
        sdk.require_able_to_load(artifact.name, artifact.compiler)
        files = {name: sdk.file(name) for name in _in_sdk(arches)}
    except InputError as error:
        return (
            listed,
            {},
            f"Ship the libraries in libraries.json, from QNN {oldest} or newer. None was copied: {error}",
        )
    note = f"lib/ holds the Android libraries of SDK {sdk.version}, which are under Qualcomm's licence."
    return listed | {"copied_from_sdk": sdk.version}, files, note


def _sdk(pipeline: Pipeline) -> Installation:
    if not (pipeline.sdk.root or any(map(os.environ.get, ROOT_VARIABLES))):
        raise InputError("neither sdk.root nor QAIRT_SDK_ROOT names an SDK.")
    return sdk_for(pipeline)


def _in_sdk(arches: list[int]) -> list[str]:
    names = [f"lib/{ANDROID}/{name}" for name in SHARED_LIBRARIES]
    for arch in arches:
        stub, skel = arch_libraries(arch)
        names += [f"lib/{ANDROID}/{stub}", f"lib/hexagon-v{arch}/unsigned/{skel}"]
    return names
