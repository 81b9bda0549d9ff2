import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.optimize

import jaxopt2 as jo
from tests import references as ref
from tests.hard_cases import CASES, judge

pytestmark = pytest.mark.usefixtures("x64")
rosenbrock, START = jo.problems.rosenbrock, np.array([-1.2, 1.0])
METHODS = {
    "gradient_descent": jo.gradient_descent(),
    "newton": jo.newton(),
    "newton_cg": jo.newton_cg(),
    "lbfgs": jo.lbfgs(),
    "lbfgsb": jo.lbfgsb(),
}


def solve(case, method=None):
    lower, upper = case.bounds or (None, None)
    fit = jo.minimize(case.fun, case.x0, method, lower=lower, upper=upper)
    return judge(case, fit.x, fit.success)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_hard_cases_with_the_default_method(case):
    assert solve(case) is None


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.slow
def test_no_false_success_on_the_hard_cases(name):
    verdicts = {c.name: solve(c, METHODS[name]) for c in CASES if c.bounds is None or name == "lbfgsb"}
    faults = {case: verdict for case, verdict in verdicts.items() if verdict}
    assert not [v for v in faults.values() if name != "gradient_descent" or "false success" in v], faults


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scale_offset_and_units_do_not_matter(dtype):
    fun = lambda x, scale, offset, unit: offset * scale + scale * rosenbrock(x / unit)
    tiny = 1e-20 if dtype == np.float32 else 1e-100
    settings = [(tiny, 0, 1), (1 / tiny, 0, 1), (1, 1e3, 1), (1, -1e3, 1), (1, 0, 1e-7), (1, 0, 1e7)]
    for scale, offset, unit in np.array(settings, dtype):
        for start in (START * unit, 0 * START):
            fit = jo.minimize(fun, start.astype(dtype), args=(scale, offset, unit))
            assert fit.success, (scale, offset, unit, start)
            np.testing.assert_allclose(fit.x / unit, 1, rtol=3 * np.finfo(dtype).eps ** 0.5)


@pytest.mark.parametrize(
    ("fun", "x0", "answer"),
    [
        (lambda x: jnp.sum(x**4), [1.0, -2.0], [0, 0]),
        (lambda x: jnp.sum(jnp.cosh(x)), [5.0, -30.0], [0, 0]),
        (lambda x: jnp.mean((x[0] - np.sin(np.arange(-50, 51))) ** 2) + x[1] ** 2, [0.0, 0.0], [0, 0]),
        (lambda x: x[0] ** 2 - 2 * x[0] + 1 + (x[1] - 1e9) ** 2, [0.0, 0.0], [1, 1e9]),
        (lambda x: 1e12 * (x[0] - 1) ** 2 + (x[1] - 2) ** 2, [0.0, 0.0], [1, 2]),
        (lambda x: jnp.sum(jnp.sqrt(1 + (x - 3) ** 2)), [1e8, -1e8], [3, 3]),
        (lambda x: jnp.sum((x**2 - 1) ** 2), [0.0, 0.0], [1, 1]),
    ],
    ids=["flat", "steep", "noisy zero", "far away", "stiff", "nearly linear", "on a maximum"],
)
def test_more_awkward_problems_and_warm_starts(fun, x0, answer):
    fit = jo.minimize(fun, x0)
    again = jo.minimize(fun, fit.x)
    assert fit.success and again.success
    np.testing.assert_allclose(abs(np.array([fit.x, again.x])), [answer] * 2, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "fun",
    [
        lambda x: -jnp.sum(x**2),
        lambda x: x[1] ** 2 - x[0] ** 3,
        lambda x: x[1] ** 2 - jnp.sqrt(x[0]),
        lambda x: x[1] ** 2 + jnp.log(x[0]),
        lambda x: x[1] ** 2 - jnp.exp(x[0]),
        lambda x: (x[0] - 3 * x[1]) ** 2 - 1e-3 * x[1],
        lambda x: jnp.exp(-x[0]) + jnp.exp(-x[1]),
        jo.problems.logistic([[1, -1], [1, 1], [1, 2]], [0, 1, 1]),
    ],
    ids=["concave", "cubic", "root", "pole", "exp", "valley", "asymptote", "separable"],
)
def test_no_success_without_a_minimum(fun, dtype):
    fit = jo.minimize(fun, np.array([1, 0.5], dtype))
    assert not fit.success
    assert np.isfinite(fit.value) and np.isfinite(fit.x).all()


def test_a_ridge_between_kinks_is_not_a_minimum():
    fit = jo.minimize(
        lambda x: 10 * abs(x[0] - x[1]) + (x[0] + x[1] - 2) ** 2, [3.0, -4.0], jo.gradient_descent()
    )
    assert not fit.success or np.allclose(fit.x, 1, atol=1e-3)


@pytest.mark.parametrize(
    ("search", "counts"),
    [
        (jo.line_search.wolfe(interpolate=False, initial_step=1.0), [5263, 33, 20]),
        (jo.line_search.wolfe(interpolate=False, initial_step=1.0, strong=False), [7630, 33, 21]),
        (jo.line_search.halving(), [8058, 33, 21]),
    ],
)
def test_textbook_iteration_counts(search, counts):
    methods = jo.gradient_descent, lambda **k: jo.bfgs(rescale=False, **k), jo.newton
    fits = [jo.minimize(rosenbrock, START, make(line_search=search), tol=1e-4, norm=2) for make in methods]
    assert [fit.steps for fit in fits] == counts


def test_exact_searches():
    steepest = jo.gradient_descent(line_search=jo.line_search.exact())
    path = jo.minimize(
        lambda x: (x[0] ** 2 + 10 * x[1] ** 2) / 2, [10, 1], steepest, max_steps=8, history=True
    ).history
    t = np.arange(9)[:, None]
    np.testing.assert_allclose(path.x, (9 / 11) ** t * np.hstack([10 + 0 * t, (-1.0) ** t]), rtol=1e-8)
    np.testing.assert_allclose(path.step_size[1:], 2 / 11, rtol=1e-8)

    method = jo.bfgs(rescale=False, line_search=jo.line_search.exact())
    x, state = ref.descend(method, lambda x: x @ ref.A @ x / 2, ref.A_START, 2)
    np.testing.assert_allclose(x, 0, atol=1e-9)
    np.testing.assert_allclose(state.memory, np.linalg.inv(ref.A), atol=1e-8)


def test_direct_and_inverse_bfgs_agree():
    run = lambda form: jo.minimize(rosenbrock, START, jo.bfgs(form=form, rescale=False), max_steps=12).x
    np.testing.assert_allclose(run("direct"), run("inverse"), rtol=1e-6)


@pytest.mark.parametrize("n", [6, 200])
@pytest.mark.parametrize("make", [jo.lbfgs, jo.lbfgsb])
def test_limited_memory_steps_are_those_of_the_two_loop_recursion(make, n):
    fun, x0 = lambda x: rosenbrock(x) + 100 * x @ x, np.random.default_rng(0).uniform(-1, 1, n)
    path = jo.minimize(fun, x0, make(memory=3), max_steps=9, history=True).history
    x, g = np.asarray(path.x), np.asarray(jax.vmap(jax.grad(fun))(path.x))
    for t in range(1, 9):
        pairs, q, a = list(zip(np.diff(x[: t + 1], axis=0), np.diff(g[: t + 1], axis=0)))[-3:], g[t], []
        for s, y in reversed(pairs):
            a.append(s @ q / (s @ y))
            q = q - a[-1] * y
        q = q * (pairs[-1][0] @ pairs[-1][1]) / (pairs[-1][1] @ pairs[-1][1])
        for (s, y), coefficient in zip(pairs, reversed(a)):
            q = q + (coefficient - y @ q / (s @ y)) * s
        np.testing.assert_allclose(x[t + 1] - x[t], -path.step_size[t + 1] * q, rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize("memory", [None, 10])
def test_bounded_least_squares_match_scipy(memory):
    rng = np.random.default_rng(0)
    for _ in range(20):
        A, b = rng.normal(size=(30, 20)) * rng.lognormal(size=20), 3 * rng.normal(size=30)
        lower, upper = rng.choice([-np.inf, -0.1, 0], 20), rng.choice([np.inf, 0.1, 1], 20)
        fun = lambda x, A, b: jnp.sum((A @ x - b) ** 2)
        fit = jo.minimize(fun, rng.normal(size=20), jo.lbfgsb(lower, upper, memory), args=(A, b))
        expected = scipy.optimize.lsq_linear(A, b, (lower, upper), method="bvls", tol=1e-14)
        assert fit.success
        np.testing.assert_allclose(fit.x, expected.x, atol=1e-7)


@pytest.mark.parametrize("memory", [None, 10])
def test_lbfgsb_stays_in_the_box_through_apply_updates(memory):
    seen, optimizer = [], jo.lbfgsb(0.1, 1.0, memory)
    pull = np.resize([-3.0, 3.0, 0.5], 24).astype(np.float32)

    def fun(x):
        jax.debug.callback(seen.append, x)
        return jnp.sum((x - pull) ** 2 + 0.1 * x**4)

    x = jnp.asarray(np.random.default_rng(0).uniform(0.1, 1, 24), jnp.float32)
    state = optimizer.init(x)
    update = jax.jit(lambda state, x: optimizer.update(jax.grad(fun)(x), state, x, value_fn=fun))
    for _ in range(8):
        updates, state = update(state, x)
        x = optax.apply_updates(x, updates)
    fit = jo.minimize(fun, 10 * pull, optimizer)
    points = np.array([*seen, x, fit.x], float)
    assert points.min() >= 0.1 and points.max() <= 1
    np.testing.assert_allclose(x, fit.x, atol=1e-4)


def test_bounds_as_pytrees_and_on_awkward_edges():
    fun = lambda p: jnp.sum((p["w"] - 2) ** 2) + jnp.sqrt(p["r"]) + p["e"] * jnp.log(p["e"])
    fit = jo.minimize(
        fun,
        {"w": [0, 0], "r": 1, "e": -1},
        lower={"w": None, "r": 0, "e": 0},
        upper={"w": [1, 5], "r": 2, "e": 2},
    )
    assert fit.success
    chex.assert_trees_all_close(fit.x, {"w": np.array([1.0, 2]), "r": 0.0, "e": np.exp(-1)})


@pytest.mark.parametrize("method", [None, *METHODS.values()])
def test_float32_parameters_with_float64_data(method):
    fit = jo.minimize(jo.problems.logistic(ref.LOGISTIC_X, ref.LOGISTIC_Y), np.zeros(2, np.float32), method)
    assert fit.success and fit.x.dtype == np.float32
    np.testing.assert_allclose(fit.x, ref.LOGISTIC_STAR, atol=1e-4)


@pytest.mark.parametrize(
    "method", [jo.sgd(0.2), jo.nesterov(0.2, 0.5), jo.adagrad(1.0), optax.sgd(0.2, 0.5), optax.lbfgs()]
)
def test_any_optimizer_drives_minimize(method):
    fit = jo.minimize(ref.tiny(), [0, 0], method)
    assert fit.success
    np.testing.assert_allclose(fit.x, ref.TINY_STAR, rtol=1e-7)


def test_failures_have_their_own_status_and_the_best_point():
    fits = {
        jo.Status.MAX_STEPS: jo.minimize(rosenbrock, START, max_steps=3),
        jo.Status.NON_FINITE: jo.minimize(rosenbrock, START, jo.sgd(1.0)),
        jo.Status.STALLED: jo.minimize(lambda x: rosenbrock(x) + 3 * abs(x[0] - 0.3), START, tol=1e-9),
        jo.Status.STOPPED: jo.minimize(rosenbrock, START, callback=lambda fit: fit.steps == 2),
    }
    for status, fit in fits.items():
        assert fit.status == status and not fit.success and fit.message == status.message
        assert rosenbrock(fit.x) <= rosenbrock(START)
        assert status == jo.Status.STALLED or float(fit.value) == pytest.approx(float(rosenbrock(fit.x)))
    assert (fits[jo.Status.MAX_STEPS].steps, fits[jo.Status.STOPPED].steps) == (3, 2)


def test_history_callback_aux_and_maximize_eagerly_and_under_jit():
    def run(x0, seen):
        fun = lambda x, top: (top - rosenbrock(x), {"sum": x.sum()})
        options = dict(args=(5.0,), has_aux=True, history=True, max_steps=99, tol=1e-8)
        return jo.maximize(fun, x0, callback=lambda fit: seen.append(float(fit.value)), **options)

    eager_seen, jit_seen = [], []
    eager, jitted = run(START, eager_seen), jax.jit(lambda x0: run(x0, jit_seen))(START)
    jax.effects_barrier()
    np.testing.assert_allclose([eager.value, eager.aux["sum"], eager.history.value[0]], [5, 2, 5 - 24.2])
    np.testing.assert_array_equal(eager_seen, eager.history.value[1:])
    np.testing.assert_allclose(eager.history.grad_norm[0], 215.6)
    np.testing.assert_allclose(jit_seen, eager_seen, rtol=1e-6)
    np.testing.assert_allclose(jitted.history.x[: eager.steps + 1], eager.history.x, rtol=1e-5)
    assert np.isnan(jitted.history.value[eager.steps + 1 :]).all()


def test_traces_once_and_recompiles_nothing(compilations):
    traces = []

    def fun(x, frame, power, weight):
        traces.append(1)
        return weight * jnp.sum((x - frame.mean(axis=0)) ** power)

    for i in range(2):
        compilations.clear()
        fit = jo.minimize(
            fun, [i, 0], args=(pd.DataFrame({"a": [1, 3 + i], "b": [True, False]}), 2, 1.0 + i), tol=10.0**-i
        )
    assert len(traces) == 2 and not compilations
    np.testing.assert_allclose(fit.x, [2.5, 0.5], atol=0.1)


def test_a_solve_that_outlasts_its_first_call_goes_on(monkeypatch):
    expected = jo.minimize(rosenbrock, START)
    monkeypatch.setattr("jaxopt2.parallel.FIRST_CALL_WORK", 1)
    fit = jo.minimize(rosenbrock, START)
    assert fit.success and abs(fit.steps - expected.steps) <= 2


@pytest.mark.parametrize("method", [jo.lbfgs(), jo.newton_cg()])
def test_a_million_variables_take_linear_memory(method):
    solve = jax.jit(lambda x: jo.minimize(lambda x: jnp.sum(jnp.exp(x) - 2 * x), x, method))
    x0 = jnp.linspace(-1, 1, 10**6)
    program = solve.lower(x0).compile()
    assert program.memory_analysis().temp_size_in_bytes < 60 * x0.nbytes
    fit = program(x0)
    assert fit.success and abs(fit.x - np.log(2)).max() < 1e-9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(fun=3), "fun must be callable"),
        (dict(fun=lambda x: x), "fun must return a scalar"),
        (dict(has_aux=True), "has_aux"),
        (dict(x0=[]), "x0 is empty"),
        (dict(x0=[1j, 0]), "x0 is complex"),
        (dict(x0=[np.inf, 0]), "x0 must be finite"),
        (dict(method="BFGS"), "method must be"),
        (dict(method=jo.bfgs(), lower=0), "cannot honour lower"),
        (dict(method=optax.adam(0.1), upper=0), "cannot honour lower"),
        (dict(lower=[0, 2], upper=1), "lower must be at most upper"),
        (dict(lower=[0, 0, 0]), "lower must be a scalar or shaped like"),
        (dict(upper=np.nan), "upper"),
        (dict(tol=-1), "tol"),
        (dict(norm=0), "norm"),
        (dict(max_steps=-1), "max_steps"),
        (dict(derivative="magic"), "derivative"),
        (dict(x0=np.zeros(10**6), method=jo.bfgs()), "jo.lbfgs"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jo.minimize(**dict(fun=rosenbrock, x0=START) | change)


def test_swings_of_momentum_are_not_a_stall():
    assert jo.minimize(ref.tiny(), np.zeros(2, np.float32), jo.adam(0.05)).success
