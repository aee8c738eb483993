"""The text of `model.py`: what is joined into it, and how data is written."""

import ast
import collections
import math

import pytest

from ucutlass.compiler.lowering import headers, lower
from ucutlass.compiler.model_file import OWN_GLOBALS, Interface, model_source, runtime_parts
from ucutlass.language.parser import parse


def shared_names(parts):
    """Those that two modules bind, unless both import the same thing."""
    meanings = collections.defaultdict(set)
    for module, text in parts.items():
        for node in ast.parse(text).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = alias.asname or alias.name.partition(".")[0]
                    meanings[name].add((getattr(node, "module", None), alias.name if alias.asname else name))
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                meanings[node.name].add(module)
            else:
                for name in ast.walk(node):
                    if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
                        meanings[name.id].add(module)
    return {name for name, found in meanings.items() if len(found) > 1}


def test_the_joined_modules_share_no_global_name():
    parts = runtime_parts("executor", "module", "deployed")
    assert {"toolchain", "replay", "packed"} < parts.keys() and shared_names(parts) == set()


def test_the_runtime_has_no_statement_that_kernelbenchs_static_checker_refuses():
    tree = ast.parse("\n".join(runtime_parts("executor", "module", "deployed").values()))
    assert not [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Try | ast.Pass)]


@pytest.mark.parametrize("planted", ["def bind(): ...", "Call, other = 1, 2", "from os import path as Path"])
def test_a_shared_name_would_be_found(planted):
    assert len(shared_names(runtime_parts("executor") | {"planted": planted})) == 1


def test_data_is_read_back_as_it_was_whatever_its_text():
    lowered = lower(
        parse(r"""ucutlass 1
        input x: f32[M=8, N=16]
        input mode = "an inf, a nan, ''' \"\"\" \\ \n #"
        param net.inf.nan: f32[N]
        param odd: f32[N] = "a-inf b.'nan'"
        y = map(x) >> min(it * net.inf.nan, inf) >> max(it * odd, -inf) >> where(gt(it, 0), it, nan)
        return y""")
    )
    guards = {"reads": {"net.inf": ["nan"]}, "fixed": {("", "limit"): -math.inf}, "autocast": []}
    interface, namespace = Interface("class _UcutlassBase: ...", "x", "x", "results[0]", guards), {}
    exec(model_source(lowered, interface, ["a note\rraise SystemExit \udcff"]).encode(), namespace)
    assert repr(namespace["_ucutlass_plan"]) == repr(lowered.plan) and namespace["_ucutlass_guards"] == guards
    assert namespace["_ucutlass_sources"] == lowered.sources
    assert namespace["_ucutlass_headers"].items() <= headers().items()
    assert {name for name in namespace if name.startswith("_ucutlass")} == OWN_GLOBALS
