"""The op table is whole, agrees with the passes, and is what the manual shows."""

import pkgutil
import runpy

import onnx

from htpflow.model.opset import MAX_OPSET
from htpflow.operators.table import OPS
from htpflow.passes import PASSES, select
from tests.support.project import ROOT


def test_every_standard_operator_has_a_row():
    names = {each.name for each in onnx.defs.get_all_schemas() if onnx.defs.has(each.name, MAX_OPSET)}
    current = {name for name in names if not onnx.defs.get_schema(name, MAX_OPSET).deprecated}
    assert current - OPS.keys() == set()


def test_each_row_names_the_pass_that_takes_its_operator():
    assert {row.decomposition for row in OPS.values()} <= {None, *(each.name for each in PASSES)}
    for each in select("import", {}, ""):
        if ".decompositions." in each["module"]:
            listed = {name for name, row in OPS.items() if row.decomposition == each["name"]}
            assert listed == pkgutil.resolve_name(each["module"]).functions.keys()


def test_the_page_of_operators_is_what_its_generator_prints():
    page = runpy.run_path(str(ROOT / "docs/operators_page.py"))["page"]()
    assert (ROOT / "docs/operators.md").read_text() == page
