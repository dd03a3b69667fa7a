"""The commands, which turn errors into exit codes."""

import argparse
import gc
import importlib
import sys
from collections.abc import Sequence

from htpflow import __version__
from htpflow.report.progress import exit_code, print_any_name

# Each is a module here, with a docstring, `add_arguments(parser)` and `run(args)`.
COMMANDS = (
    "init", "run", "status", "watch", "freeze", "accept", "debug", "tune", "profile", "diff", "report",
    "inspect", "package", "lock", "check", "repro", "cache", "worker", "devices", "doctor",
)  # fmt: skip
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_EPILOG = "Exit codes: 0 success, 1 a gate failed, 2 a bad spec or input, 3 a tool or device broke."


def program() -> int:
    """`main` as a whole process, which has no use for collecting garbage as it starts or ends."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    status = main()
    gc.freeze()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    print_any_name()
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        args = _parser(arguments).parse_args(arguments)
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except Exception as exception:
        return exit_code(exception)


def _parser(arguments: list[str]) -> argparse.ArgumentParser:
    description = "Incremental, gated builds from ONNX to Qualcomm Hexagon NPU contexts."
    parser = argparse.ArgumentParser(prog="htpflow", description=description, epilog=_EPILOG)
    parser.add_argument("--version", action="version", version=f"htpflow {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # Importing only the command that was asked for keeps an idle run short.
    for name in [word for word in arguments[:1] if word in COMMANDS] or COMMANDS:
        module = importlib.import_module(f"htpflow.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
