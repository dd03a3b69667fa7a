"""A run of qnn-net-run on a device, as data: what to push there, and the command."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from htpflow.devices.shell import ShellCommand
from htpflow.spec.socs import Soc
from htpflow.toolchains.sdk.commands import PREPARE_LIBRARY
from htpflow.toolchains.sdk.installation import Installation
from htpflow.toolchains.sdk.invocation import Invocation

ANDROID = "aarch64-android"
_VENDOR_DSP_FOLDERS = ("/vendor/dsp/cdsp", "/vendor/lib/rfsa/adsp", "/system/lib/rfsa/adsp", "/dsp")


@dataclass(frozen=True)
class DeviceRun:
    """Under `folder`, all jobs share runtime/, and each has jobs/<job>/ for its artifact and inputs.

    The compiler is in prepare/, which only a run that asks for it can see. So an FCB that lacks the
    device's context fails, rather than being compiled there unnoticed.
    """

    invocation: Invocation
    soc: Soc
    folder: str
    job: str

    @property
    def work(self) -> str:
        return f"{self.folder}/jobs/{self.job}"

    @property
    def sdk_files(self) -> dict[str, str]:
        """By their place under `folder`, the SDK's files that the device needs."""
        arch = self.soc.arch
        libraries = (*self.invocation.all_libraries, f"libQnnHtpV{arch}Stub.so")
        files = (
            f"bin/{ANDROID}/{self.invocation.tool}",
            *(f"lib/{ANDROID}/{name}" for name in libraries),
            f"lib/hexagon-v{arch}/unsigned/libQnnHtpV{arch}Skel.so",
        )
        return {
            f"{'prepare' if file.endswith(PREPARE_LIBRARY) else 'runtime'}/{Path(file).name}": file
            for file in files
        }

    def command(self, *args: str) -> ShellCommand:
        runtime = f"{self.folder}/runtime"
        visible = dict.fromkeys(f"{self.folder}/{Path(place).parent}" for place in self.sdk_files)
        env = {
            "LD_LIBRARY_PATH": ":".join(visible),
            "ADSP_LIBRARY_PATH": ";".join((runtime, *_VENDOR_DSP_FOLDERS)),
        }
        return ShellCommand((f"{runtime}/{self.invocation.tool}", *args), self.work, env)

    def lines(self, sdk: Installation) -> list[str]:
        pushes = (
            shlex.join(("adb", "push", str(sdk.root / file), f"{self.folder}/{place}"))
            for place, file in self.sdk_files.items()
        )
        command = shlex.join(("adb", "shell", str(self.command(*self.invocation.args))))
        job = f"# The files above, the artifact and its inputs are pushed to {self.work!r}."
        return [*self.invocation.file_lines(), job, *pushes, command]
