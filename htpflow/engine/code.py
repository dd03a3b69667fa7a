"""Digests of source code: of the whole package, and of all that one module can reach.

An Action is keyed on the second, so an edit to a report or a command rebuilds nothing. A module reaches:

- what it imports, also inside functions, and the packages above each of those
- a module that it names literally after "-m" or in `import_module`
- the data files beside it that it names or that share its stem, and the JSON schemas if it names one

Files count byte for byte. Comments could be left out, but ONNX Script copies docstrings into models.
"""

import importlib.util
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from htpflow.engine.digests import digest_bytes, digest_json
from htpflow.engine.identity import versions
from htpflow.errors import InputError

if TYPE_CHECKING:
    import ast

PACKAGE = "htpflow"
_FOLDER = Path(__file__).parent.parent
_NAMED_MODULE = re.compile(rb"""(?:["']-m["'],|import_module\()\s*["'](\w[\w.]*)["']""")
_PARSING = threading.Lock()  # `ast` is not thread-safe in 3.11.

# The `code_digest` of each of our modules. It is cached under `package_digest`, so an idle run parses
# nothing.
known_digests: dict[str, str] = {}


class _Module(NamedTuple):
    """One module's files and imports.

    `files` has the digests of its source and its data, by their paths below the import path.
    """

    files: Mapping[str, str]
    imports: list[str]


@cache
def package_digest() -> str:
    """The digest of all of htpflow, which is the same in a checkout and in a wheel."""
    return digest_json(package_files())


@cache
def package_files() -> dict[str, str]:
    """Each file's digest, by a path such as "htpflow/errors.py" or "schemas/io.schema.json"."""
    schemas = (_FOLDER if (_FOLDER / "schemas").is_dir() else _FOLDER.parent) / "schemas"
    found = {f"schemas/{each.name}": digest_bytes(_read(each)) for each in schemas.glob("*.json")}
    for folder, subfolders, names in os.walk(_FOLDER):
        subfolders[:] = set(subfolders) - {"__pycache__", "schemas"}
        prefix = PACKAGE + folder.removeprefix(str(_FOLDER)).replace(os.sep, "/")
        for name in names:
            if not name.startswith(".") and not name.endswith(("~", ".orig")):
                found[f"{prefix}/{name}"] = digest_bytes(_read(f"{folder}/{name}"))
    return found


def confirm_package() -> None:
    """Raise if htpflow's files have changed since this process hashed them.

    New workers would run the new code, and store its results under the keys of the old.
    """
    if package_files() != package_files.__wrapped__():
        raise InputError("htpflow was upgraded or edited after this process started. Restart the process.")


def package_modules() -> list[str]:
    sources = (path.removesuffix(".py") for path in package_files() if path.endswith(".py"))
    return [path.removesuffix("/__init__").replace("/", ".") for path in sources]


def is_ours(module: str) -> bool:
    return module.partition(".")[0] == PACKAGE


def code_digest(module: str) -> str:
    """The digest of all that `module` can reach. A user's module is read anew, since it may be edited."""
    if not is_ours(module):
        return digest_json(reached(module))
    if module not in known_digests:
        known_digests[module] = digest_json(reached(module))
    return known_digests[module]


def reached(module: str) -> dict[str, str]:
    """The digest of each file that `module` can reach.

    From a user's module, each library counts by its version, and each of our modules by its `code_digest`.
    """
    found: dict[str, str] = {}
    seen, waiting = set(), [module]
    while waiting:
        if (name := waiting.pop()) and name not in seen:
            seen.add(name)
            each = _our_module(name) if is_ours(module) else _other_module(name, module)
            found |= each.files
            waiting += [name.rpartition(".")[0], *each.imports]
    return found


@lru_cache
def imports_of(source: bytes) -> list[str]:
    """What a source may import when it runs. `from a import b` gives "a.b", whether or not b is a module."""
    import ast

    try:
        with _PARSING:
            tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Running it gives the better message.
        return []
    named = (f"{name.decode()}.__main__" for name in _NAMED_MODULE.findall(source))
    return sorted({*_imports(tree), *named})


def _imports(node: "ast.AST") -> Iterator[str]:
    import ast

    blocks = ["body", "orelse", "finalbody", "handlers", "cases"]
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        start = "." * node.level + (f"{node.module}." if node.module else "")
        yield from (start + alias.name for alias in node.names)
    elif isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING":
        blocks.remove("body")
    for block in blocks:
        for child in getattr(node, block, ()):
            yield from _imports(child)


@cache
def _our_module(name: str) -> _Module:
    """Read a module of htpflow.

    Libraries are not followed: an Action lists those that matter in its `tools`.
    """
    stem = name.replace(".", "/")
    for path in (f"{stem}/__init__.py", f"{stem}.py"):
        if path in package_files():
            files, imports = _module(path, f"{_FOLDER.parent}/{path}")
            # Use the digests from when `package_digest` was taken, even if a file has been edited since.
            files = {each: digest for each, digest in package_files().items() if each in files}
            return _Module(files, [each for each in imports if is_ours(each)])
    return _Module({}, [])


def _other_module(name: str, root: str) -> _Module:
    """Read a module that the user's module `root` imports.

    An installed library is read only if it contains `root`.
    """
    if is_ours(name):
        return _Module({name: code_digest(name)}, [])
    top, *rest = name.split(".")
    if top in sys.stdlib_module_names or top == "__main__" or not (spec := importlib.util.find_spec(top)):
        return _Module({}, [])
    places = [Path(each) for each in spec.submodule_search_locations or ()]
    origin = Path(spec.origin) if spec.origin else None
    installed = origin and {"site-packages", "dist-packages"} & set(origin.parts)
    if installed and top != root.partition(".")[0]:
        return _Module(versions(top), [])
    below = [place.joinpath(*rest) for place in places]
    candidates = [file for it in below for file in (it / "__init__.py", it.with_suffix(".py"))]
    for file in candidates if rest else [origin] if origin else []:
        if file.is_file():
            suffix = "/__init__.py" if file.name == "__init__.py" else ".py"
            return _module(name.replace(".", "/") + suffix, str(file))
    return _Module({}, [])


def _module(path: str, file: str) -> _Module:
    source, folder = _read(file), path[: path.rfind("/") + 1]
    files = {path: digest_bytes(source)}
    if b"__file__" in source or b"resources" in source:
        files |= {folder + data.name: digest_bytes(_read(data)) for data in _data(Path(file), source)}
    if path.startswith(f"{PACKAGE}/") and re.search(rb"\.schema\.json[\"']", source):
        files |= {name: digest for name, digest in package_files().items() if name.startswith("schemas/")}
    return _Module(files, [_absolute(name, folder) for name in imports_of(source)])


def _data(module: Path, source: bytes) -> Iterator[Path]:
    for each in module.parent.iterdir():
        named = each.stem == module.stem or os.fsencode(each.name) in source
        if named and each.suffix != ".py" and each.is_file():
            yield each


def _absolute(name: str, folder: str) -> str:
    if not (level := len(name) - len(name.lstrip("."))):
        return name
    return ".".join([*folder.split("/")[:-level], name[level:]])


def _read(path: str | Path) -> bytes:
    with open(path, "rb", buffering=0) as stream:  # noqa: PTH123 (pathlib is slow)
        return stream.read().replace(b"\r\n", b"\n")
