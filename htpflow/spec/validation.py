"""From a tree of text to data that fits the spec's schema.

The schema says what each scalar is. So `1e-3` is a number and `W8A8` a precision, while a tensor called `007`
or `no` stays the name that was typed.
"""

import json
import math
import re
from contextlib import suppress
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from htpflow.errors import SpecError, did_you_mean, nearest
from htpflow.spec.schemas import schema_path
from htpflow.spec.tree import Node, parse

Schema = dict[str, Any]

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {
    "object": "a mapping",
    "array": "a list",
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}
_BOUNDS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "above {}",
    "minItems": "a list of at least {}",
    "maxItems": "a list of at most {}",
    "minProperties": "a mapping of at least {}",
    "minLength": "some text",
    "uniqueItems": "a list with no value twice",
    "pattern": "named with letters, digits and _ . + - only",
}


def read_document(data: bytes, name: str) -> tuple[dict[str, Any], dict[str, int]]:
    """The spec as valid data, and the line of each key by its dotted path."""
    reader = _Reader(json.loads(schema_path("spec").read_bytes()), name)
    tree = parse(data, name)
    if not isinstance(tree.value, dict):
        raise SpecError.at(
            f"{name}:1", "a spec is a mapping with `model` and `targets`. `htpflow init` writes one."
        )
    document = reader.read(tree, reader.root, "")
    errors = Draft202012Validator(reader.root).iter_errors(document)
    if found := [(reader.lines.get(_dotted(error), 1), _describe(error)) for error in errors]:
        line, problem = min(found)
        raise SpecError.at(f"{name}:{line}", problem)
    return document, reader.lines


class _Reader:
    def __init__(self, root: Schema, name: str) -> None:
        self.root, self._name = root, name
        self.lines: dict[str, int] = {}

    def read(self, node: Node, schema: Schema, path: str) -> Any:
        self.lines[path] = node.line
        schema = self._resolve(schema.get("then", schema) if isinstance(node.value, dict) else schema)
        prefix = f"{path}." if path else ""
        if isinstance(node.value, list):
            items = schema.get("items", {})
            return [self.read(item, items, f"{prefix}{index}") for index, item in enumerate(node.value)]
        if isinstance(node.value, dict):
            entries = (
                (key, child, self._schema_of(key, child, schema, path)) for key, child in node.value.items()
            )
            # A known key with nothing after it, as when its entries are commented out, is a key left out.
            return {
                key: self.read(child, within, prefix + key)
                for key, child, within in entries
                if child.value is not None or "properties" not in schema
            }
        return None if node.value is None else _scalar(node.value, schema)

    def _resolve(self, schema: Schema) -> Schema:
        return self.root["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    def _schema_of(self, key: str, child: Node, schema: Schema, path: str) -> Schema:
        known = schema.get("properties", {})
        within: Schema | bool = known.get(key, schema.get("additionalProperties", {}))
        if isinstance(within, dict):
            return within
        homes = [
            section for section, it in self.root["properties"].items() if key in it.get("properties", ())
        ]
        close = nearest(key, known)
        if homes and not (close and close.startswith(key[:3])):
            advice = f" It belongs under {homes[0]}."
        else:
            advice = did_you_mean(key, known) or f" The keys here are {', '.join(known)}."
        raise SpecError.at(
            f"{self._name}:{child.line}", f"unknown key {key!r}{f' in {path}' if path else ''}.{advice}"
        )


def _scalar(text: str, schema: Schema) -> Any:
    """The value that the schema expects, or the text as it is for the validator to refuse."""
    if "enum" in schema:
        return next((choice for choice in schema["enum"] if _plain(str(choice)) == _plain(text)), text)
    types = _types(schema)
    if "boolean" in types and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if "integer" in types or "number" in types:
        with suppress(ValueError):
            return int(text)
        with suppress(ValueError):
            if math.isfinite(number := float(text)):
                return int(number) if number.is_integer() else number
    return text.replace("\\", "/") if schema.get("format") == "path" else text


def _plain(word: str) -> str:
    return re.sub(r"[-_ ]|\.0$", "", word).lower()


def _types(schema: Schema) -> list[str]:
    types = schema.get("type", [])
    return [types] if isinstance(types, str) else list(types)


def _dotted(error: ValidationError) -> str:
    return ".".join(map(str, error.absolute_path))


def _shown(value: object) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "empty" if value is None else repr(value)


def _describe(error: ValidationError) -> str:
    key = _dotted(error)
    value: Any = error.instance
    rule: Any = error.validator_value
    assert isinstance(error.schema, dict) and isinstance(error.validator, str)
    if error.validator == "required":
        return f"{key} needs {' and '.join(repr(name) for name in rule if name not in value)}."
    shown = _shown(value)
    if error.validator == "enum":
        choices = [str(choice) for choice in error.schema["enum"]]
        return f"{key} is {shown}.{did_you_mean(str(value), choices)} It must be one of {', '.join(choices)}."
    if error.validator == "type":
        return f"{key} is {shown}. It must be {' or '.join(_KINDS[kind] for kind in _types(error.schema))}."
    if error.validator in _BOUNDS:
        return f"{key} is {shown}. It must be {_BOUNDS[error.validator].format(rule)}."
    return f"{key}: {error.message}."
