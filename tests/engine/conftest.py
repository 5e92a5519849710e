from contextlib import ExitStack

import pytest

import mpkspec
from tests.engine.scripts import LONGEST, MODELS, load_scarce
from tests.families import DIVISIBLE
from tests.shapes import write_spec


@pytest.fixture
def open_engine(tmp_path):
    """Gives the engine of one of MODELS, with random weights."""
    with ExitStack() as models:

        def open_(name, scarce=False, longest=LONGEST, **options):
            spec = write_spec(tmp_path, *DIVISIBLE[MODELS[name]])
            options |= {"max_context": longest} | ({"longest": longest} if scarce else {})
            load = load_scarce if scarce else mpkspec.load
            return models.enter_context(load(spec, "random", "cpu", **options))._engine

        yield open_
