import re
import shutil
import sys

import pytest

from htpflow.engine import code
from htpflow.engine.action import Action
from htpflow.engine.execution.executor import LocalExecutor
from htpflow.engine.execution.processes import Processes
from htpflow.engine.session import Session
from htpflow.engine.store import Store
from htpflow.spec.load import load_specs
from htpflow.stages.plan import final_stages
from tests.support.project import ROOT
from tests.support.small import TWO_TARGETS, small_project

# Each process of an Action writes down the files that it opens, under the Action's key.
TRACER = """
import os, re, sys
if key := re.search(r"v1/tmp/([0-9a-f]{32})", os.getcwd() + str(sys.orig_argv)):
    trace = open(os.path.join(os.path.dirname(__file__), key[1]), "a", buffering=1)
    sys.addaudithook(lambda event, args: event == "open" and print(args[0], file=trace))
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(**sources):
        for name, text in sources.items():
            path = tmp_path / (name if "." in name else f"{name}.py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        sys.path_importer_cache.clear()

    return write


@pytest.mark.slow
def test_every_file_that_an_action_of_a_real_build_loads_is_in_its_key(tmp_path, monkeypatch):
    (tmp_path / "traces").mkdir()
    (tmp_path / "traces/sitecustomize.py").write_text(TRACER)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{tmp_path / 'traces'}")
    project, store = small_project(tmp_path / "project", **TWO_TARGETS), Store(tmp_path / "store")
    session = Session(final_stages(load_specs([project / "net.yaml"])[0]), store, project / "build")
    executor = LocalExecutor(store)
    executor.processes = Processes(fork=False)  # A forked worker has the modules of earlier Actions too.
    results = [session.build(task, executor) for task in session.tasks.values()]
    store.close()
    assert all(result.usable for result in results)
    for action in (action for result in results for action in result.actions):
        opened = (tmp_path / "traces" / action.key).read_text()
        sources = re.sub(r"__pycache__/(\w+)\..*", r"\1.py", opened)
        loaded = set(re.findall(f"^{re.escape(str(ROOT))}/((?:htpflow|schemas)/.*)", sources, re.MULTILINE))
        keyed = {path for module in action.code for path in code.reached(module)}
        assert action.function.partition(":")[0].replace(".", "/") + ".py" in loaded
        assert loaded - keyed == set(), action.function
        assert not [path for path in keyed if re.match("htpflow/(cli|report|runs|stages/checks)/", path)]


@pytest.mark.parametrize("module", ["quantize", "compiler", "fcb", "emulator", "hextimate"])
def test_a_new_pass_soc_or_spec_key_reruns_no_vendor_tool(module):
    keyed = code.reached(f"htpflow.toolchains.embedded.{module}")
    unrelated = r"schemas/|htpflow/(passes\.py|spec/(socs|pipeline)\.|toolchains/sdk/|.*/toolchain\.py)"
    assert [path for path in keyed if re.match(unrelated, path)] == []


def test_an_upgrade_rebuilds_only_what_it_can_change(built, tmp_path):
    for name in ("htpflow", "schemas"):
        shutil.copytree(ROOT / name, tmp_path / "new" / name)
    built.env = {"PYTHONPATH": str(tmp_path / "new")}

    def edit(name, text="\nEDITED = True\n"):
        with (tmp_path / "new/htpflow" / name).open("a") as source:
            source.write(text)

    for name in ("report/html/page.py", "cli/run.py", "stages/checks/context.py", "stages/verify.py"):
        edit(name)
    edit("report/html/report.css", "\n.edited{}")
    outcome = built.run().ok()
    assert outcome.having("fresh") == set(outcome.tasks)
    assert ".edited{}" in (built.build / "report.html").read_text(encoding="utf-8")
    edit("quantization/convert.py")
    outcome = built.run().ok()
    assert (outcome.ran, outcome.tasks["convert"]["why"]) == ({"convert"}, "new htpflow version")


@pytest.mark.parametrize(
    "source",
    [
        "import os, kit.deep.helper as h",
        "def run():\n try:\n  pass\n except OSError:\n  from kit.deep import (  # )\n helper)",
        "from .deep.helper import thing",
        "from .deep import helper",
        "if TYPE_CHECKING:\n    pass\nelse:\n    import kit.deep.helper",
        "command = [sys.executable, '-m', 'kit.deep.helper']",
        "importlib.import_module('kit.deep.helper')",
    ],
)
def test_a_module_reaches_what_it_imports_or_starts(write, source):
    write(**{"kit/__init__": "", "kit/main": source, "kit/other": "", "kit/deep/__init__": ""})
    write(**{"kit/deep/helper": "from .. import last", "kit/last": "import kit.main"})
    names = {"__init__", "main", "deep/__init__", "deep/helper", "last"}
    assert code.reached("kit.main").keys() == {f"kit/{name}.py" for name in names}


def test_an_import_for_types_alone_reaches_nothing(write):
    write(main="if TYPE_CHECKING:\n    import helper", helper="")
    assert code.reached("main").keys() == {"main.py"}


def test_a_module_reaches_the_data_that_it_reads(write):
    write(main="Path(__file__).with_name('rules.txt')", **{"main.csv": "", "rules.txt": "", "other.txt": ""})
    assert code.reached("main").keys() == {"main.py", "main.csv", "rules.txt"}
    assert "htpflow/spec/socs.csv" in code.reached("htpflow.spec.socs")
    assert "schemas/spec.schema.json" in code.reached("htpflow.spec.load")


def test_a_pass_from_outside_is_keyed_with_its_helpers_and_libraries(write):
    def key():
        passes = [{"name": "mine", "module": "my_pass:Mine", "options": {}}]
        return Action("htpflow.passes:run_passes", params={"passes": passes}).key

    write(my_pass="import numpy, my_helper, htpflow.errors", my_helper="FACTOR = 1", unrelated="")
    before = key()
    write(unrelated="import my_pass")
    assert key() == before
    write(my_helper="FACTOR = 2")
    assert key() != before
    assert code.reached("my_pass").keys() == {
        "my_pass.py",
        "my_helper.py",
        "numpy",
        "htpflow",
        "htpflow.errors",
    }


def test_a_store_spares_later_runs_the_parsing(built):
    probe = "import htpflow.engine.code as c\nc.imports_of = None"
    (built / "sitecustomize.py").write_text(probe)
    built.env = {"PYTHONPATH": f"{ROOT}:{built.folder}"}
    assert built.run().ok().ran == set()
