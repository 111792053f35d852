"""No module of the package imports itself by way of others."""

import ast
import graphlib
import importlib.util
import pathlib

import pytest

import optix_ops


def imports(root):
    """For each module under `root`, the others that it names in any import, wherever that is."""
    paths = {}
    for path in root.rglob("*.py"):
        parts = path.relative_to(root.parent).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path

    def named_in(module, node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if not isinstance(node, ast.ImportFrom):
            return []
        package = module if paths[module].stem == "__init__" else module.rpartition(".")[0]
        source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        # `from package import module` needs that module, and nothing that the package defines.
        return [x if (x := f"{source}.{alias.name}") in paths else source for alias in node.names]

    return {
        module: {
            name
            for node in ast.walk(ast.parse(path.read_text()))
            for name in named_in(module, node)
            if name in paths
        }
        for module, path in paths.items()
    }


def find_circle(root):
    try:
        graphlib.TopologicalSorter(imports(root)).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_the_package_has_no_import_circle():
    assert find_circle(pathlib.Path(optix_ops.__file__).parent) is None


@pytest.mark.parametrize(
    "way_back",
    [
        "def f():\n    import package.a",
        "if TYPE_CHECKING:\n    from package.a import A",
        "from .. import a",
        "from package import A",
    ],
)
def test_a_circle_is_found_however_it_is_written(tmp_path, way_back):
    root = tmp_path / "package"
    (root / "inner").mkdir(parents=True)
    (root / "__init__.py").write_text("from package.a import A")
    (root / "a.py").write_text("from package.inner import b")
    (root / "inner/b.py").write_text("")
    assert find_circle(root) is None
    (root / "inner/b.py").write_text(way_back)
    assert {"package.a", "package.inner.b"} <= set(find_circle(root))
