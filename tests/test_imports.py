"""What import-linter's layers cannot see: circles among the modules of one layer."""

import graphlib

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too. The error names the modules of any circle."""
    graph = grimp.build_graph("algoperf", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("algoperf.spec") < order.index("algoperf.runner.trial")
