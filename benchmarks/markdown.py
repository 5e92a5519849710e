"""Each table of the docs, from the results: a function that yields its header and then its rows."""

from benchmarks.decode import BASELINE, LONG_ANSWER, SPEED, TORCH_COMPILE, TRANSFORMERS
from benchmarks.parts import TABLES
from benchmarks.simulator import measured_and_simulated

_FLOOR_HEADER = ("Floor, ms", "Ratio")
_TECHNIQUES = {
    "polling": "Hand-offs by polling the data, against counters",
    "split attention": "A head's context split over SMs",
    "register tiles": "Tiles that wait in registers",
    "prefetch": "Prefetch into L2",
    "pacing": "Few tiles in flight, against the whole ring",
    "deep ring": "A deep ring, against one of 3 tiles",
}
_CASE_HEADER = "Batch", "Prompt tokens", "ms a step", *_FLOOR_HEADER, "Target"


def _by_spec(rows):
    return {row["spec"]: row for row in rows}


def _times(row):
    return f"{row['ms']:.3f}", f"{row['floor_ms']:.3f}", f"{row['ratio']:.3f}"


def _target(row):
    return f"{row['target']:g}" if row["target"] else ""


def _case(row):
    return row["rows"], f"{row['prompt_tokens']:,}", *_times(row), _target(row)


def speed(results):
    costs = "Cost of tracing", "Memory beyond weights and KV"
    yield "Spec", "ms a token", *_FLOOR_HEADER, "Target", *costs
    for row in results.rows(SPEED):
        costs = f"{row['tracing_cost']:.1%}", f"{row['extra_mb']:.0f} MB"
        yield row["spec"], *_times(row), _target(row), *costs


def long_answer(results):
    yield "Spec", "Tokens", "ms a token", *_FLOOR_HEADER
    for row in results.rows(LONG_ANSWER):
        yield row["spec"], f"{row['prompt_tokens']:,} + {row['new_tokens']:,}", *_times(row)


def rivals(results):
    """Each rival's time, and in brackets how many times ours that is."""
    yield "Spec", "mpkspec, ms", "A kernel for each op", "`torch.compile`", "transformers"
    others = [_by_spec(results.rows(table)) for table in (BASELINE, TORCH_COMPILE, TRANSFORMERS)]
    for ours in results.rows(SPEED):
        found = (other.get(ours["spec"]) for other in others)
        cells = (f"{r['ms']:.3f} ({r['ms'] / ours['ms']:.2f}x)" if r else "" for r in found)
        yield ours["spec"], f"{ours['ms']:.3f}", *cells


def _worth(row):
    more_ms = row["ms"] - row["defaults_ms"]
    turned = "off" if row["on_by_default"] else "on"
    return f"{turned}: {more_ms:+.3f} ({more_ms / row['defaults_ms']:+.1%})"


def worth(results):
    rows = results.rows(TABLES["worth"])
    specs, cells = _by_spec(rows), {(row["technique"], row["spec"]): _worth(row) for row in rows}
    yield "Technique", *specs
    yield "The defaults, ms a token", *(f"{row['defaults_ms']:.3f}" for row in specs.values())
    for technique, label in _TECHNIQUES.items():
        yield label, *(cells.get((technique, spec), "") for spec in specs)


def tune(results):
    yield "Spec", "Defaults, ms", "Tuned, ms", "Defaults are slower by", "The winner's changes"
    for row in results.rows(TABLES["tune"]) + results.rows(TABLES["tune-30b"]):
        changes = ", ".join(
            f"`{k}: {'null' if v is None else v}`" for k, v in row["winner"].items()
        )
        times = f"{row['defaults_ms']:.3f}", f"{row['ms']:.3f}", f"{row['loss']:.1%}"
        yield row["spec"], *times, changes or "None"


def loaders(results):
    yield (
        "Loader",
        "Tiles in the ring",
        "Matmuls of many rows",
        "ms a token",
        "Ratio",
        "2,048 tokens in, ms",
    )
    for row in results.rows(TABLES["loaders"]):
        times = f"{row['ms']:.3f}", f"{row['ratio']:.2f}", f"{row['long_prompt_ms']:.0f}"
        yield row["loader"], row["ring_tiles"], f"`{row['matmuls']}`", *times


def families(results):
    yield "Family", "Shape", "Billions", "ms a token", *_FLOOR_HEADER, "First token, ms"
    for row in results.rows(TABLES["families"]):
        shape = row["family"], row["spec"], f"{row['billions']:.1f}"
        yield *shape, *_times(row), f"{row['first_token_ms']:.0f}"


def requests(results):
    yield "Case", "ms a step", *_FLOOR_HEADER, "Target"
    for row in results.rows(TABLES["contexts"]):
        case = f"{row['prompt_tokens']:,} cached tokens"
        yield f"{row['spec']}, {case}", *_times(row), _target(row)


def first_token(results):
    yield "Spec", "mpkspec, ms", "transformers, ms", "Ratio"
    for row in results.rows(TABLES["first-token"]):
        yield (
            row["spec"],
            f"{row['ms']:.1f}",
            f"{row['transformers_ms']:.1f}",
            f"{row['ratio']:.2f}",
        )


def ranks(results):
    more = "Batch 8, ms a step", "First token after 2,048, ms"
    yield "Spec", "Ranks", "ms a token", "Times one rank", *more
    for row in results.rows(TABLES["ranks"]):
        has_more = "batch_ms" in row
        more = (f"{row['batch_ms']:.3f}", f"{row['first_token_ms']:.0f}") if has_more else ("", "")
        yield row["spec"], row["ranks"], f"{row['ms']:.3f}", f"{row['ratio']:.3f}", *more


def mixed_load(results):
    yield "Spec", "Tokens a second", "Target", "Gap between tokens, median, ms", "99th percentile"
    for row in results.rows(TABLES["mixed-load"]):
        cache = f", {row['cache_gb']:g} GiB of cache" if row["cache_gb"] else ""
        rates = f"{row['tokens_per_second']:,.0f}", f"{row['target']:,}"
        gaps = f"{row['token_gap_p50_ms']:.1f}", f"{row['token_gap_p99_ms']:.1f}"
        yield row["spec"] + cache, *rates, *gaps


def serving(results):
    yield "Spec", "Through HTTP", "ms", "Beside, ms", "Ratio", "Target"
    for row in results.rows(TABLES["serving"]):
        if "ratio" in row:
            beside = f"{row['beside_ms']:,.3f}", f"{row['ratio']:.3f}", f"{row['target']:g}"
        else:
            beside = "", "", f"{row['most_ms']} ms" if "most_ms" in row else ""
        yield row["spec"], row["case"], f"{row['ms']:,.3f}", *beside


def prefill(results):
    yield "Spec", "Prompt tokens", "First token, ms", "Target"
    for row in results.rows(TABLES["prefill"]):
        yield row["spec"], f"{row['prompt_tokens']:,}", f"{row['ms']:,.1f}", _target(row)


def batches(results):
    yield "Spec", "Batch", "ms a step", *_FLOOR_HEADER, "Target", "Distinct experts a layer"
    for row in results.rows(TABLES["batches"]):
        experts = f"{row['distinct_experts']:.1f}" if row["distinct_experts"] else ""
        yield row["spec"], row["rows"], *_times(row), _target(row), experts


def formats(results):
    yield "Spec", "Format", *_CASE_HEADER
    for row in results.rows(TABLES["formats"]):
        yield row["spec"], row["format"], *_case(row)


def formats_prefill(results):
    yield "Format", "First token, ms", "Times that in bfloat16"
    for row in results.rows(TABLES["formats-prefill"]):
        ratio = f"{row['ms'] / row['plain_ms']:.2f}" if row["plain_ms"] else ""
        yield row["format"], f"{row['ms']:.1f}", ratio


def models(results):
    yield "Spec", *_CASE_HEADER
    for row in results.rows(TABLES["models"]):
        yield row["spec"], *_case(row)


def models_prefill(results):
    yield "Spec", "First token, ms", "Target"
    for row in results.rows(TABLES["models-prefill"]):
        yield row["spec"], f"{row['ms']:.1f}", _target(row)


def rounds(results):
    yield "Case", "Drafts", "Forced length", "ms a round", *_FLOOR_HEADER, "Target, ms"
    for row in results.rows(TABLES["rounds"]):
        yield row["spec"], row["drafts"], row["accept"], *_times(row), _target(row)


def acceptance(results):
    yield "Drafter", "Drafts", "Task", "Temperature", "Tokens", "Tokens a round"
    for row in results.rows(TABLES["acceptance"]):
        case = row["draft"], row["drafts"], row["task"], row["temperature"], row["tokens"]
        yield *case, f"{row['accepted_length']:.2f}"


def lossless_size(results):
    yield "Weights", "Bits a weight", "Strips with patches", "Strips also kept in bfloat16"
    for row in results.rows(TABLES["lossless-size"]):
        yield (
            f"`{row['weights']}`",
            f"{row['bits']:.3f}",
            f"{row['patched']:.1%}",
            f"{row['spilt']:.3%}",
        )


def perplexity(results):
    yield "Format", "Perplexity", "Change", "Standard error", "Same best token"
    rows = results.rows(TABLES["perplexity"])
    yield "`bf16`", f"{rows[0]['bfloat16']:.2f}", "", "", ""
    for row in rows:
        change = f"{row['change']:+.1%}", f"{row['standard_error']:.1%}"
        yield f"`{row['format']}`", f"{row['perplexity']:.2f}", *change, f"{row['same_guess']:.0%}"


def curve(results):
    bound = "Bound, ms", "Set by", "Ratio"
    yield "Spec", "Rows", "Bucket", "Step, ms", *bound, "cuBLAS's matmuls alone, ms"
    for row in results.rows(TABLES["curve"]):
        step = f"{row['rows']:,}", f"`{row['bucket']}`", f"{row['ms']:.2f}"
        bound = f"{row['bound_ms']:.2f}", row["bound_by"], f"{row['ratio']:.2f}"
        yield row["spec"], *step, *bound, f"{row['cublas_ms']:.2f}"


def sampling(results):
    rows = results.rows(TABLES["sampling"])
    cells = {(row["settings"], row["spec"]): f"{row['more_us']:.0f}" for row in rows}
    yield "Settings", *(specs := _by_spec(rows))
    for settings in dict.fromkeys(row["settings"] for row in rows):
        yield settings, *(cells.get((settings, spec), "") for spec in specs)


def simulator(predictions):
    """An error that misses its target is in bold."""
    yield "Model", "Step", "Bucket", "Measured, ms", "Simulated, ms", "Error"
    for row in predictions:
        error = f"{row.error:+.1%}" if row.met else f"**{row.error:+.1%}**"
        times = f"{row.measured_ms:.3f}", f"{row.simulated_ms:.3f}"
        yield row.model, row.step, f"`{row.bucket}`", *times, error


def scaling(results):
    """A speed-up is over the fewest GPUs that the model fits in."""
    times = "Simulated step, ms", "Simulated speed-up", "Simulated communication, ms", "Floor, ms"
    yield "Model", "GPUs", "Weights on each, GB", *times
    fewest = {}
    for row in results.rows(TABLES["scaling"]):
        ms, speedup = row["simulated_ms"], "does not fit"
        if row["fits"]:
            speedup = f"{fewest.setdefault(row['spec'], ms) / ms:.2f}x"
        figures = f"{ms:.2f}", speedup, f"{row['communication_ms']:.2f}", f"{row['floor_ms']:.2f}"
        yield row["spec"], row["ranks"], f"{row['weights_gb']:.1f}", *figures


def _step_and_overlap(totals):
    overlap = totals.overlap()
    times = f"{totals.step_ns / 1e6:.3f}", f"{overlap.exposed_ns / 1e6:.3f}"
    return *times, f"{overlap.hidden_share:.0%}", f"{overlap.byte_hidden_share:.0%}"


def simulated_ranks(results):
    """Each figure of a trace, and in brackets that of its simulation."""
    step = "Cached tokens", "Measured step, ms", "Simulated step, ms", "Error"
    yield "Run", *step, "Exposed, ms", "Hidden, of the window", "Hidden, by byte"
    for row in (row for row in results.rows(TABLES["ranks"]) if "trace" in row):
        real, simulated = measured_and_simulated(results.folder / row["trace"])
        steps, *others = zip(_step_and_overlap(real), _step_and_overlap(simulated), strict=True)
        run = f"{row['spec']}, {row['ranks']} ranks", f"{real.context:,.0f}"
        error = f"{simulated.step_ns / real.step_ns - 1:+.1%}"
        yield *run, *steps, error, *(f"{measured} ({model})" for measured, model in others)


_HOST = {  # by table: what it measures, and its figures
    "compile-time": (
        "`mpkspec emit {spec}`, from process start",
        "{cold_s:.1f} s cold, {cached_s:.1f} s cached",
    ),
    "lowering": (
        "Lowering {spec} with {layers[0]} layers and with {layers[1]}, in CPU time",
        "{cpu_s[0]:.2f} s and {cpu_s[1]:.2f} s: {ratio:.1f} times as long",
    ),
    "host-memory": (
        "Peak host memory while loading a checkpoint onto the GPU",
        "{peak_gb[0]:.2f} GB for one of {stored_gb[0]:.1f} GB; "
        "{peak_gb[1]:.2f} GB for one of {stored_gb[1]:.1f} GB",
    ),
    "cpu": (
        "{spec} on the CPU, prompt included",
        "{tokens_a_second:.1f} tokens/s; float32 transformers {transformers_tokens_a_second:.1f}",
    ),
    "viewer": (
        "The viewer on {records:,} task records, at {size[0]} x {size[1]}",
        "Opens in {open_s:.1f} s; a frame takes {frame_ms:.0f} ms, at worst {worst_frame_ms:.0f}",
    ),
}


def host(results, page):
    """A table without results keeps the lines that it has in `page`."""
    yield "What", "Figure", "Cores", "Table"
    for name, texts in _HOST.items():
        if not results.rows(TABLES[name]):
            kept = (line for line in page.splitlines() if line.endswith(f" | `{name}` |"))
            yield from (line.strip("| ").split(" | ") for line in kept)
        for entry in results.entries(TABLES[name]).values():
            for row in entry["rows"]:
                yield *(text.format(**row) for text in texts), entry["cores"], f"`{name}`"


def cards(results):
    """A line for each run's card, as each measures its own bandwidth."""
    yield "Card", "GB/s", "Context, MB", "CUDA", "torch", "transformers", "Tables"
    tables_of = {}
    for name, table in TABLES.items():
        for entry in results.entries(table).values():
            if name not in _HOST and (card := entry["card"]):
                measured = f"{card['bandwidth_gb_s']:,.0f}", f"{card['context_mb']:.0f}"
                cuda = f"{card['driver'] // 1000}.{card['driver'] % 1000 // 10}"
                versions = (entry["versions"][p] or "" for p in ("torch", "transformers"))
                tables_of.setdefault((card["name"], *measured, cuda, *versions), {})[name] = None
    for cells, names in tables_of.items():
        yield *cells, ", ".join(f"`{name}`" for name in names)


def as_text(lines):
    lines = list(lines)
    header, *rows = (f"| {' | '.join(map(str, cells))} |" for cells in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *rows])
