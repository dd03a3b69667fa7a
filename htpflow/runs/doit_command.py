"""What doit was asked to do. It does not tell a dodo.py, so its command line is parsed again."""

from dataclasses import dataclass
from pathlib import Path

from doit.cmd_base import DodoTaskLoader
from doit.cmdparse import CmdOption, CmdParse, CmdParseError
from doit.doit_cmd import DoitMain


@dataclass(frozen=True)
class DoitCommand:
    name: str
    names: tuple[str, ...] = ()
    always: bool = False
    dodo_module: str = "dodo"
    processes: bool = False
    jobs: int | None = None

    @classmethod
    def parse(cls, arguments: list[str]) -> "DoitCommand":
        commands = {command.get_name(): command for command in DoitMain.DOIT_CMDS}
        name = next((word for word in arguments if word in commands), "run")
        command = commands[name]
        if name not in ("run", "info", "forget", "clean", "list"):
            return cls(name)
        options = (*command.base_options, *DodoTaskLoader.cmd_options, *command.cmd_options)
        parser = CmdParse([CmdOption(option | {"choices": []}) for option in options])
        parser.overwrite_defaults({"par_type": "thread", "num_process": None})
        try:
            values, names = parser.parse([word for word in arguments if word != name])
        except CmdParseError:  # doit reports it.
            return cls(name)
        tasks = tuple(word for word in names if not word.startswith("-"))
        processes = values.get("par_type") == "process"
        module = Path(values["dodoFile"]).stem
        return cls(name, tasks, values.get("always", False), module, processes, values.get("num_process"))
