"""Imports point one way and form no circle. The sources are read, so lazy imports count too."""

import ast
import graphlib
import importlib.util
import textwrap

import pytest
from support import ROOT

# From the lowest on. A module has the level of its longest prefix here, and imports only from that level and below.
LEVELS = [
    ["hotloop._version", "hotloop._pickling", "hotloop._pickles_0_1"],
    ["hotloop.kernels.core", "hotloop.kernels.name_clash"],
    ["hotloop.kernels.formulas", "hotloop.kernels.math"],
    ["hotloop.kernels.cpu", "hotloop.kernels.cuda"],
    ["hotloop.kernels.ops"],
    ["hotloop.kernels.graph", "hotloop.kernels.njit"],
    ["hotloop.kernels"],
    ["hotloop._options"],
    ["hotloop.optim"],
    ["hotloop.layers"],
    ["hotloop.training"],
    ["hotloop.interop"],
    ["hotloop"],
]
LEVEL_OF = {prefix: level for level, prefixes in enumerate(LEVELS) for prefix in prefixes}
LIBRARY = [f"hotloop.{name}" for name in ("kernels", "optim", "layers", "training", "interop")]
# Who must not import what, whatever their levels.
FORBIDDEN = [
    (["hotloop.kernels.core"], ["numba", "llvmlite"]),
    (["hotloop.kernels.cpu"], ["hotloop.kernels.cuda"]),
    (["hotloop.kernels.cuda"], ["hotloop.kernels.cpu"]),
    (["hotloop.kernels.reference"], ["hotloop", "numba"]),
    (LIBRARY, ["hotloop.kernels.reference", "jax", "scipy", "torch"]),
]
BRIDGES = {"jax": "hotloop.interop.jax", "torch": "hotloop.interop.torch"}  # each may import its framework
ANYTHING = "a name that is known only at run time"
IMPORTS_FRAMEWORKS_BY_NAME = {"hotloop.bench.races", "hotloop.interop.extras"}


def is_within(module, prefixes):
    return any(f"{module}.".startswith(f"{prefix}.") for prefix in prefixes)


def package_sources():
    """The text of each module by its name, where that of a package ends with `.__init__`."""
    paths = [path for name in ("hotloop", *LIBRARY) for path in (ROOT / name.split(".")[-1]).rglob("*.py")]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("hotloop.") for path in paths]
    return {f"hotloop.{name}": path.read_text() for name, path in zip(names, paths, strict=True)}


def dynamic_targets(call, tree, module, package, modules):
    """What a call of `import_module` may import. A name that ends with a variable stands for those in `__all__`."""
    known, name = {"__name__": module, "__package__": package}, ""
    for part in call.args[0].values if isinstance(call.args[0], ast.JoinedStr) else call.args[:1]:
        value = part.value if isinstance(part, ast.FormattedValue) else part
        if (text := value.value if isinstance(value, ast.Constant) else known.get(ast.unparse(value))) is None:
            break
        name += text
    else:
        return [importlib.util.resolve_name(name, package)]
    if "." not in name:
        return [ANYTHING]
    parent = importlib.util.resolve_name(name, package).rpartition(".")[0] if name != "." else package
    children = [other for other in modules if other.rpartition(".")[0] == parent]
    for node in tree.body:
        if parent == module and isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            children = [child for child in children if child.rpartition(".")[2] in ast.literal_eval(node.value)]
    return children if is_within(parent, ["hotloop"]) else [parent]


def import_graph(sources):
    """The modules that each module imports, anywhere in its source."""
    modules = {name.removesuffix(".__init__") for name in sources}
    graph = {}
    for name, source in sources.items():
        module, package, tree = name.removesuffix(".__init__"), name.rpartition(".")[0], ast.parse(source)
        targets = graph[module] = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                targets.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                targets.update(path if (path := f"{base}.{alias.name}") in modules else base for alias in node.names)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
                targets.update(dynamic_targets(node, tree, module, package, modules))
    return graph


def level(module):
    return LEVEL_OF[max((prefix for prefix in LEVEL_OF if is_within(module, [prefix])), key=len)]


def is_allowed(module, target, graph):
    if target == ANYTHING:
        return module in IMPORTS_FRAMEWORKS_BY_NAME
    if is_within(target, ["hotloop"]) and (target not in graph or level(target) > level(module)):
        return False
    if is_within(module, ["hotloop.kernels.reference"]) and is_within(target, ["hotloop.kernels.reference"]):
        return True
    if is_within(module, [BRIDGES.get(target.partition(".")[0])]):
        return True
    return not any(is_within(module, who) and is_within(target, what) for who, what in FORBIDDEN)


def wrong_imports(graph):
    pairs = [(module, target) for module, targets in graph.items() for target in targets]
    return sorted(f"{module} imports {target}" for module, target in pairs if not is_allowed(module, target, graph))


def circle(graph):
    """The modules of one circle of imports, or an empty list."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


@pytest.fixture(scope="module")
def graph():
    return import_graph(package_sources())


def test_imports_point_down(graph):
    assert {"hotloop.kernels", "hotloop.training.saving"} <= graph["hotloop"]
    wrong = wrong_imports(graph)
    assert not wrong, "\n".join(wrong)


def test_imports_form_no_circle(graph):
    modules = circle(graph)
    assert not modules, " -> ".join(modules)


def graph_with(**sources):
    """Of a small package whose modules are empty but for these. In their names, `__` stands for a dot."""
    names = "kernels.core.a", "kernels.core.b", "kernels.cpu.c", "kernels.cuda.d", "kernels.math", "kernels.ops.e"
    packages = "", ".kernels", ".kernels.core", ".kernels.cpu", ".kernels.cuda", ".kernels.reference", ".layers"
    empty = [f"hotloop.{name}" for name in names] + [f"hotloop{package}.__init__" for package in packages]
    given = {f"hotloop.kernels.{name.replace('__', '.')}": textwrap.dedent(text) for name, text in sources.items()}
    return import_graph(dict.fromkeys(empty, "") | given)


@pytest.mark.parametrize(
    ("module", "source", "target"),
    [
        ("core__a", "from hotloop.kernels.cpu import c", "hotloop.kernels.cpu.c"),
        ("core__a", "from ..math import exp", "hotloop.kernels.math"),
        ("core__a", "import numba.extending", "numba.extending"),
        ("core__a", "from .gone import name", "hotloop.kernels.core.gone"),
        ("cpu__c", "def f():\n    from hotloop.kernels.cuda import d", "hotloop.kernels.cuda.d"),
        ("cuda__d", "if TYPE_CHECKING:\n    from ..cpu.c import Name", "hotloop.kernels.cpu.c"),
        ("math", "importlib.import_module('.ops.e', __package__)", "hotloop.kernels.ops.e"),
        ("math", "def __getattr__(name):\n    import_module(f'{__package__}.cpu.{name}')", "hotloop.kernels.cpu.c"),
        ("ops__e", "importlib.import_module(name)", ANYTHING),
        ("ops__e", "from hotloop import kernels", "hotloop.kernels"),
        ("ops__e", "import torch", "torch"),
    ],
)
def test_a_wrong_import_is_found(module, source, target):
    expected = f"hotloop.kernels.{module.replace('__', '.')} imports {target}"
    assert wrong_imports(graph_with(**{module: source})) == [expected]


def test_a_circle_through_a_lazy_import_is_found():
    assert not circle(graph_with(core__a="from . import b"))
    graph = graph_with(core__a="from . import b", core__b="def f():\n    from .a import name")
    assert set(circle(graph)) == {"hotloop.kernels.core.a", "hotloop.kernels.core.b"}
