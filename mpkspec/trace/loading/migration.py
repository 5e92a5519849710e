"""Brings the manifest of an older trace up to date. Arrays that it lacks are read as empty."""

from mpkspec.trace.format import VERSION, Manifest, Op

RENAMED_CORES = {"product": "matmul"}
_RENAMED_UNITS = {"lane": "worker"}


def _renamed(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    def names(op: Op) -> dict[str, str]:
        core, unit = RENAMED_CORES.get(op.core, op.core), _RENAMED_UNITS.get(op.unit, op.unit)
        return {"core": core, "unit": unit}

    return tuple(op.model_copy(update=names(op)) for op in ops)


def migrated(manifest: Manifest) -> Manifest:
    """The kinds of step of version 1 keep their names, since they were other kernels."""
    if manifest.version == VERSION:
        return manifest
    kinds = tuple(k.model_copy(update={"ops": k.ops and _renamed(k.ops)}) for k in manifest.kinds)
    changes = {"version": VERSION, "ops": _renamed(manifest.ops), "kinds": kinds}
    return manifest.model_copy(update=changes)
