"""The JSON schemas, which a wheel carries inside the package and a checkout keeps beside it."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


def schema_path(name: str) -> Path:
    folder = _PACKAGE / "schemas" if (_PACKAGE / "schemas").is_dir() else _PACKAGE.parent / "schemas"
    return folder / f"{name}.schema.json"
