"""The parts, their tables, and choosing among them by name."""

from benchmarks import (
    compile_time,
    cpu,
    curve,
    decode,
    families,
    first_token,
    formats,
    host_memory,
    long_and_sampled,
    lowering,
    many_rows,
    models,
    older_loader,
    perplexity,
    planted_runs,
    ranks,
    scaling,
    serving,
    simulator_runs,
    speculation,
    techniques,
    tuning,
    viewer,
)
from mpkspec.errors import InputError, suggest

# `speed` comes first, as it counts the memory of a model that has run nothing else.
PARTS = {
    "decode": (
        decode.SPEED,
        decode.LONG_ANSWER,
        decode.BASELINE,
        decode.TRANSFORMERS,
        decode.TORCH_COMPILE,
    ),
    "techniques": (techniques.WORTH, tuning.TUNE, tuning.TUNE_30B, older_loader.LOADERS),
    "families": (families.FAMILIES,),
    "requests": (
        long_and_sampled.CONTEXTS,
        long_and_sampled.SAMPLING,
        first_token.FIRST_TOKEN,
    ),
    "many-rows": (many_rows.MIXED_LOAD, many_rows.PREFILL, many_rows.BATCHES, curve.CURVE),
    "formats": (
        formats.FORMATS_PREFILL,
        formats.FORMATS,
        formats.LOSSLESS_SIZE,
        perplexity.PERPLEXITY,
    ),
    "todays-models": (models.MODELS, models.MODELS_PREFILL),
    "speculation": (speculation.ROUNDS, speculation.ACCEPTANCE),
    "server": (serving.SERVING,),
    "parallel": (ranks.RANKS,),
    "simulator": (simulator_runs.SIMULATOR, scaling.SCALING),
    "debugger": (planted_runs.DEMO, planted_runs.PLANTED),
    "host": (
        compile_time.COMPILE_TIME,
        lowering.LOWERING,
        host_memory.HOST_MEMORY,
        viewer.VIEWER,
        cpu.CPU,
    ),
}
TABLES = {table.name: table for tables in PARTS.values() for table in tables}


def _jobs_of(name):
    group, _, wanted = name.partition(":")
    if group not in PARTS | TABLES:
        raise InputError(f"there is no part or table `{group}`; {suggest(group, PARTS | TABLES)}")
    jobs = [(t, subject) for t in PARTS.get(group) or [TABLES[group]] for subject in t.subjects]
    if not wanted:
        return jobs
    labels = [subject.label for _, subject in jobs]
    if wanted not in labels:
        raise InputError(f"`{group}` does not measure `{wanted}`; {suggest(wanted, labels)}")
    return [(table, subject) for table, subject in jobs if subject.label == wanted]


def choose(names, skipped=()):
    """Pairs of a table and a subject. A name is a part or a table, with `:SUBJECT` for just one."""
    chosen, left_out = ({job for n in side for job in _jobs_of(n)} for side in (names, skipped))
    every = ((table, subject) for table in TABLES.values() for subject in table.subjects)
    return [job for job in every if job in chosen and job not in left_out]
