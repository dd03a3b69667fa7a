"""Looking into a folder that htpflow wrote."""

import json

import jsonschema

from htpflow.spec.load import schema_path


def tree(folder):
    """Every file's bytes, by its name in the folder."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def valid(path, schema):
    data = json.loads(path.read_bytes())
    jsonschema.validate(data, json.loads(schema_path(schema).read_bytes()))
    return data
