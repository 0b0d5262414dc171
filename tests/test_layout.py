import collections
import re

from helpers import ROOT

from pleo_stage.core.cache import imports_of
from pleo_stage.files import SOURCES

# A part imports only from itself and from the rows above it.
PARTS = [
    {"settings", "files", "core"},
    {"nets"},
    {"slides"},
    {"clinical"},
    {"nuclei", "stage"},
    {"case", "case_analysis"},
    {"reports"},
    {"study", "runner"},
    {"public"},
    {"commands", "cli"},
]
ROW = {part: row for row, parts in enumerate(PARTS) for part in parts}


def part_of(module):
    return module.split(".")[0]


def imported_by(module):
    """The library's modules that `module` imports, whether at its top or inside a function."""
    names = [(f"{origin}.{name}".lstrip("."), origin) for origin, name in imports_of(module).values()]
    return {whole if whole in SOURCES else origin for whole, origin in names} & SOURCES.keys()


def exported_modules():
    notebooks = [path for path in (ROOT / "nbs").rglob("[!_]*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    return [(name, path) for path in notebooks for name in re.findall(r'"#\| default_exp ([\w.]+)', path.read_text())]


def test_each_module_has_one_notebook():
    counts = collections.Counter(name for name, _ in exported_modules() if name != "__init__")
    assert [name for name, count in counts.items() if count > 1] == []
    assert counts.keys() == SOURCES.keys()


def test_the_supporting_notebooks_mirror_the_package():
    supporting = [(name, path) for name, path in exported_modules() if "lib" in path.relative_to(ROOT).parts]
    misplaced = [name for name, path in supporting if path != ROOT / "nbs/lib" / f"{name.replace('.', '/')}.ipynb"]
    assert set(misplaced) <= {"__init__"}
    assert len(list((ROOT / "pleo_stage").glob("*.py"))) <= 12


def test_a_part_imports_only_from_those_above_it():
    imports = [(module, other) for module in SOURCES for other in imported_by(module)]
    assert len(imports) > 300
    assert [(a, b) for a, b in imports if ROW[part_of(b)] > ROW[part_of(a)]] == []
    assert [(a, b) for a, b in imports if {part_of(a), part_of(b)} == {"nuclei", "stage"}] == []


def test_no_modules_import_each_other_in_a_circle():
    from graphlib import TopologicalSorter

    order = TopologicalSorter({module: imported_by(module) for module in SOURCES}).static_order()
    assert set(order) == SOURCES.keys()
