"""Checks what only one command needs: Graphviz for `graph`, and transformers for `verify`."""

import shutil
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec

from mpkspec.tools.doctor.finding import Finding

_OLDEST_TRANSFORMERS = (5, 23)

MEND_GRAPHVIZ = "`apt install graphviz`, `brew install graphviz` or https://graphviz.org/download/"
MEND_VERIFY = "pip install torch 'transformers>={}.{}'".format(*_OLDEST_TRANSFORMERS)


def check_graphviz() -> Iterator[Finding]:
    if (path := shutil.which("dot")) is None:
        found = "no `dot` is on the PATH, so `graph` can write only .dot files"
        yield Finding("graphviz", "missing", found, MEND_GRAPHVIZ)
        return
    import graphviz

    for kind in ("svg", "png"):
        graphviz.pipe("dot", kind, b"digraph { a -> b }", quiet=True)
    version = ".".join(map(str, graphviz.version()))
    details = {"version": version, "path": path}
    yield Finding("graphviz", "ok", f"{version} at {path}, which drew a graph", None, details)


def check_verify() -> Iterator[Finding]:
    names = ("torch", "transformers")
    if absent := [name for name in names if find_spec(name) is None]:
        found = f"no {' or '.join(absent)}, which only `mpkspec verify` needs"
        yield Finding("verify", "missing", found, MEND_VERIFY)
        return
    versions = {name: str(import_module(name).__version__) for name in names}
    found = " and ".join(f"{name} {version}" for name, version in versions.items())
    if tuple(map(int, versions["transformers"].split(".")[:2])) >= _OLDEST_TRANSFORMERS:
        yield Finding("verify", "ok", found, None, versions)
    else:
        yield Finding("verify", "missing", f"{found}, which is too old", MEND_VERIFY, versions)
