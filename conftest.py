import itertools

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pytest
from matplotlib import pyplot

import jaxopt2 as jo

matplotlib.use("Agg")


def pytest_addoption(parser):
    parser.addoption(
        "--half", type=int, choices=(0, 1), help="run every test, but only every other case of each"
    )


def pytest_collection_modifyitems(config, items):
    """Compiling takes most of the time, so CI deals a test's cases out between its two versions of jax."""
    if (half := config.getoption("--half")) is not None:
        tests = [
            list(cases) for _, cases in itertools.groupby(items, lambda item: item.nodeid.partition("[")[0])
        ]
        # By bit parity, so that no value of a two-valued parameter always falls to one half.
        colour = lambda i, case: bin(i).count("1") + len(case.originalname)
        kept = lambda cases: [case for i, case in enumerate(cases) if colour(i, case) % 2 == half]
        items[:] = [case for cases in tests for case in (cases if len(cases) == 1 else kept(cases))]


@pytest.fixture(autouse=True, scope="session")
def names_for_docstring_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jo=jo, np=np, optax=optax)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
