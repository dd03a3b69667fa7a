"""Show the store's size and hit rate, or prune it.

The store is .htpflow/ in the working directory, or $HTPFLOW_CACHE. Runs prune it to its limit, which
$HTPFLOW_CACHE_SIZE sets. Pruning is safe while builds run.
"""

import argparse
import json
import math
from collections.abc import Mapping
from typing import Any

from htpflow.engine.cache.pruning import Contents, entries, prune, size_of
from htpflow.engine.cache.store import FORMAT
from htpflow.engine.remote.address import Address
from htpflow.engine.settings import BYTES, quantity
from htpflow.engine.store import SIZE_VARIABLE, Store, default_root
from htpflow.errors import InputError
from htpflow.text import byte_size, counted, printable

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["prune"], help="remove the least recently used results")
    parser.add_argument("--max-size", type=size, metavar="SIZE", help="prune down to this, such as 5GB")
    parser.add_argument("--max-age", type=_age, metavar="AGE", help="prune what is unused for, say, 30d")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    store = Store(default_root())
    limits = {"max_bytes": args.max_size, "max_age_s": args.max_age}
    limits = {name: limit for name, limit in limits.items() if limit is not None}
    if bool(args.action) != bool(limits):
        raise InputError("to prune, write `htpflow cache prune` with --max-size 5GB, --max-age 30d or both.")
    pruned = prune(store, **limits) if args.action else None
    facts = _facts(store) | ({"freed_bytes": pruned.freed_bytes, "in_use": pruned.in_use} if pruned else {})
    print(json.dumps(facts) if args.json else "\n".join(map(printable, _lines(facts))))
    return 0


def size(text: str) -> float:
    return _quantity(text, BYTES, "a size such as 500MB or 5GB")


def _age(text: str) -> float:
    return _quantity(text, _SECONDS, "an age such as 12h or 30d")


def _quantity(text: str, units: Mapping[str, float], expected: str) -> float:
    if (amount := quantity(text, units)) is None:
        raise argparse.ArgumentTypeError(f"give {expected}")
    return amount


def _facts(store: Store) -> dict[str, Any]:
    totals = store.usage.totals()
    counts = {name: totals[name] for name in ("local_hits", "shared_hits", "misses")}
    others = (path for path in store.root.glob("v*") if path.name[1:].isdecimal() and path.name != FORMAT)
    shared, contents = Address.in_force(), Contents(store)
    limit = contents.limit(store.stated_limit)
    return {
        "schema": 1,
        "store": str(store.root),
        "bytes": contents.size,
        "pinned_bytes": contents.pinned_bytes,
        "limit_bytes": None if math.isinf(limit) else int(limit),
        "limit_is_default": store.stated_limit is None,
        "records": sum(1 for _ in entries(store.records)),
        **counts,
        "hit_rate": 1 - totals["misses"] / totals.total() if totals else None,
        "other_formats": {path.name: size_of(path) for path in sorted(others)},
        "remote": str(shared) if shared else None,
    }


def _lines(facts: Mapping[str, Any]) -> list[str]:
    rows = {"store": facts["store"]}
    if "freed_bytes" in facts:
        kept = "; running builds still use the rest" if facts["in_use"] else ""
        rows["freed"] = byte_size(facts["freed_bytes"]) + kept
    rows["size"] = f"{byte_size(facts['bytes'])}, {counted(facts['records'], 'result')}"
    rows["pinned"] = f"{byte_size(facts['pinned_bytes'])}, for each pipeline's present and previous build"
    limit = "none" if facts["limit_bytes"] is None else byte_size(facts["limit_bytes"])
    origin = f"the default; {SIZE_VARIABLE} sets another" if facts["limit_is_default"] else SIZE_VARIABLE
    rows["limit"] = f"{limit} ({origin})"
    counts = "{local_hits:,} from the store, {shared_hits:,} from a shared cache, {misses:,} run"
    rate = facts["hit_rate"]
    rows["hit rate"] = "nothing built yet" if rate is None else f"{rate:.0%} ({counts.format_map(facts)})"
    for name, held in facts["other_formats"].items():
        rows[f"{name}/"] = f"{byte_size(held)} in another release's format; delete it once that is gone"
    if facts["remote"]:
        rows["shared"] = facts["remote"]
    return [f"{label:10}{text}" for label, text in rows.items()]
