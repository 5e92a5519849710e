"""What a server with `--allow-tracing` and a viewer that attaches to it agree on."""

from pydantic import BaseModel, FiniteFloat

from mpkspec.trace.format import Count

LOAD_PATH, TRACE_PATH = "/debug/load", "/debug/trace"
DEFAULT_S, MOST_S = 2, 10  # of a capture
FIRST_STEP_S = 20  # that a capture waits for on a quiet server


class Load(BaseModel):
    """From `steps` on, these are sums since the server started."""

    model: str
    device: str
    clock_s: FiniteFloat
    running: Count
    waiting: Count
    kv_pages: Count
    kv_pages_used: Count
    steps: Count
    prompt_tokens: Count
    cached_tokens: Count
    new_tokens: Count
    first_tokens: Count
    first_tokens_s: FiniteFloat  # the time that they took
