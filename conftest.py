import itertools
import os

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pytest
from matplotlib import pyplot

import jaxopt2 as jo
from jaxopt2.parallel import machine

matplotlib.use("Agg")

# Nearly all of the suite's time is compiling. The tests' own `jit` calls get jax 0.10's older, quicker code
# generator, while eager ensembles and batches keep the one that users get.
for option in machine.SOLVER_OPTIONS:
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --{option}=false"
    machine.CPU_OPTIONS[option] = machine.BUSY_CPU_OPTIONS[option] = True


def pytest_addoption(parser):
    parser.addoption(
        "--half", type=int, choices=(0, 1), help="run every test, but only every other case of each"
    )


def pytest_collection_modifyitems(config, items):
    """CI deals a test's cases out between its two versions of jax."""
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
def unoptimised(monkeypatch):
    """For tests of many tiny programs: skip LLVM's passes."""
    for options in (machine.CPU_OPTIONS, machine.BUSY_CPU_OPTIONS):
        monkeypatch.setitem(options, "xla_backend_optimization_level", 0)
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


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
