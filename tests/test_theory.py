import jax
import numpy as np
import pytest

import jaxopt2 as jo
from jaxopt2 import theory
from tests import references as ref
from tests.references import LOGISTIC_STAR, LOGISTIC_START, TINY_STAR, tiny

pytestmark = pytest.mark.usefixtures("x64")
GIVEN = theory.Constants(m=2, L_max=2, s_star=0.5)
logistic = lambda l2=0: jo.problems.logistic(ref.LOGISTIC_X, ref.LOGISTIC_Y, l2)
opaque = lambda p: jo.FiniteSum(lambda b, row: p.loss(b, row), p.data, weights=p.weights)


def test_theorem_2_and_the_corollary():
    bounds = [
        [theory.distance_bound(GIVEN, a, 1000, 1, loose=loose) for a in (6e-4, 2e-3, 6e-3)]
        for loose in (False, True)
    ]
    np.testing.assert_allclose(
        bounds, [[0.0908683, 8.37499e-4, 1.518219e-3], [0.301562, 0.0189655, 1.524829e-3]], rtol=1e-5
    )
    plans = [theory.plan(GIVEN, 1e-5 * 2**k, 1) for k in range(9)]
    assert [p.steps for p in plans] == [305177, 143935, 67646, 31666, 14759, 6846, 3160, 1452, 664]
    assert [round(1e5 * p.learning_rate) for p in plans] == [2, 4, 8, 16, 32, 64, 127, 253, 502]


def test_constants_and_bounds_on_four_points():
    c = theory.constants(tiny(), TINY_STAR)
    np.testing.assert_allclose(
        [*c.given().values(), *c.L_i], [1.381966011, 3.618033989, 10, 1.84, 3.68, 5.6, 4, 2, 4, 10]
    )
    weighted = theory.constants(tiny(), TINY_STAR, sampling=jo.sampling.importance(c.L_i))
    np.testing.assert_allclose([weighted.L_max, weighted.s_star], [5, 1.75])
    found = [
        theory.lemma1(c, 0.05, 18.5, 48),
        theory.lemma2(c, 0.05, 18.5),
        theory.gap_bound(c, 0.02, 100, 2.575),
        theory.gap_bound(c, jo.schedules.harmonic(1, 40), 100, 2.575),
        *theory.distance_bound(c, 0.05, [10, 50], 1.45),
    ]
    np.testing.assert_allclose(
        found, [-0.707918, -0.439822, 0.246642, 0.754107, 0.841752, 0.173560], atol=1e-6
    )
    assert c.certified and not theory.constants(tiny(), [0, 0]).certified


def test_logistic_constants_are_certified_only_with_a_penalty():
    c, penalised = (
        theory.constants(logistic(), LOGISTIC_STAR),
        theory.constants(logistic(0.1), [0.20095199, 0.35122202]),
    )
    np.testing.assert_allclose(
        [c.m, c.L, c.L_max, c.s_star], [0.02599791, 0.28493115, 0.4525, 0.28678155], atol=1e-7
    )
    np.testing.assert_allclose([penalised.m, penalised.s_star], [0.1, 0.29105701], atol=1e-7)
    assert penalised.certified and not c.certified


@pytest.mark.parametrize("p", [3, 60])
def test_local_constants_of_any_loss_match_the_closed_form(p):
    rng = np.random.default_rng(0)
    problem = jo.problems.least_squares(
        rng.normal(size=(200, p)), rng.normal(size=200), 0.1, weights=rng.random(200)
    )
    exact, local = (theory.constants(q, np.ones(p), batch_size=3) for q in (problem, opaque(problem)))
    np.testing.assert_allclose(*([c.m, c.L, c.L_max, c.s_star] for c in (local, exact)), rtol=1e-6)
    assert not local.certified


@pytest.mark.parametrize(
    ("rate", "options", "errors"),
    [
        (0.05, {}, [1.055, 0.567860063, 0.0885516992, 0.0172843067, 0.0171528062]),
        (0.05, dict(batch_size=2), [1.018125, 0.508805440, 0.0599110166, 0.00812486144, 0.00804557860]),
        (
            0.05,
            dict(batch_size=2, sampling="subset"),
            [1.00583333, 0.489825819, 0.0515219227, 0.00531922443, 0.00525583246],
        ),
        (
            0.05,
            dict(sampling=jo.sampling.importance([4, 2, 4, 10])),
            [1.00375, 0.489789355, 0.0624658720, 0.0163384501, 0.0160246424],
        ),
        (jo.schedules.harmonic(1, 40), {}, [1.2225, 0.881261831, 0.319746265, 0.0139489554, 0.000167548544]),
    ],
)
def test_exact_errors(rate, options, errors):
    predicted = theory.predict(tiny(), TINY_STAR, [0, 0], rate, [1, 3, 10, 50, 2000], **options)
    np.testing.assert_allclose(predicted.error, errors, rtol=1e-7)
    assert callable(rate) or np.allclose(predicted.mean[2], [0.629021815, 0.816106230])


def test_linearised_errors_and_the_notes_runs():
    predict = lambda rate, steps: theory.predict(logistic(), LOGISTIC_STAR, LOGISTIC_START, rate, steps)
    errors = [predict(rate, [10**5, 10**6]).error for rate in (0.0006, 0.002, 0.006)]
    np.testing.assert_allclose(
        errors, [[0.002176, 0.000649], [0.002164, 0.002163], [0.006491] * 2], atol=1e-6
    )
    miss = [-0.014, 1.195] - (p := predict(0.002, 10**5)).mean
    assert miss @ np.linalg.solve(p.covariance, miss) == pytest.approx(3.83, abs=0.01)
    np.testing.assert_allclose(predict(lambda t: 0.002, 10**5).covariance, p.covariance, rtol=1e-8)


@pytest.mark.parametrize("seed", range(8))
def test_certified_bounds_hold_and_plans_are_met(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.standard_t(4, (12, 3)), rng.normal(size=12)
    problem, x0 = (
        jo.problems.least_squares(X, y, seed % 2, weights=rng.uniform(0.2, 2, 12)),
        3 * rng.normal(size=3),
    )
    best, t = jo.minimize(problem, x0).x, np.array([0, 1, 10, 100, 3000])
    options = dict(
        batch_size=1 + seed % 4,
        sampling=["iid", "subset", jo.sampling.importance(1 + rng.random(12))][seed % 3],
    )
    c, predict = (
        theory.constants(problem, best, **options),
        lambda a, t: theory.predict(problem, best, x0, a, t, **options),
    )
    assert c.certified
    exact = predict(rate := 0.9 / c.L_max, t)
    assert np.all(theory.distance_bound(c, rate, t, exact.error[0]) >= exact.error)
    for rate in (0.99 / (c.L * c.w), jo.schedules.harmonic(2 / c.m, 2.01 * c.L * c.w / c.m)):
        assert np.all(theory.gap_bound(c, rate, t, exact.gap[0]) >= predict(rate, t).gap * (1 - 1e-12))
    plan = theory.plan(c, 0.05, exact.error[0])
    runs = jo.simulate(
        problem, jo.sgd(plan.learning_rate), x0, steps=plan.steps, runs=200, x_star=best, **options
    )
    assert runs["error"].mean[-1] <= 0.05


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: theory.distance_bound(c, 0.1, 1, 1), "< 1/L_max = 0.1"),
        (lambda c: theory.gap_bound(c, 0.05, 1, 1), "0.0493559"),
        (lambda c: theory.gap_bound(c, jo.schedules.harmonic(0.5, 40), 1, 1), "a > 1/m"),
        (lambda c: theory.gap_bound(c, jo.schedules.harmonic(1, 2), 1, 1), "raise b to 20.26"),
        (lambda c: theory.gap_bound(GIVEN, 0.01, 1, 1), "lacks L and s and w"),
        (lambda c: theory.distance_bound(c, 0.01, -1, 1), "steps"),
        (lambda c: theory.constants(tiny(), TINY_STAR, sampling="shuffle"), "independent"),
        (lambda c: theory.constants(tiny(), [1.0]), "x_star"),
    ],
)
def test_a_failed_condition_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(theory.constants(tiny(), TINY_STAR))


def test_the_control_variate_agrees_with_plain_runs_and_cuts_the_variance():
    options = dict(steps=20_000, runs=2000, record=5)
    reduced = theory.expected_error(logistic(), LOGISTIC_STAR, LOGISTIC_START, 0.006, **options)
    plain = jo.simulate(logistic(), jo.sgd(0.006), LOGISTIC_START, x_star=LOGISTIC_STAR, key=1, **options)[
        "error"
    ]
    assert np.all(abs(reduced.mean - plain.mean) <= 4 * plain.stderr + 1e-12)
    assert (plain.stderr[-1] / reduced.stderr[-1]) ** 2 > 100
    # x_star need not be exact.
    exact = theory.expected_error(tiny(), [0.7, 1.0], [0, 0], 0.05, steps=30, runs=5)
    np.testing.assert_allclose(
        exact.mean, theory.predict(tiny(), [0.7, 1.0], [0, 0], 0.05, exact.steps).error
    )


def test_orders_of_convergence():
    well = lambda x: jax.numpy.exp(x) - 2 * x
    order = lambda fit: theory.convergence_order(abs(fit.history.x - np.log(2)))
    np.testing.assert_allclose(order(jo.scalar.newton(well, 1, history=True)), [2, 0.5], rtol=0.05)
    assert order(jo.scalar.secant(well, 0, 1, history=True)).order == pytest.approx(1.618, abs=0.05)
    np.testing.assert_allclose(
        theory.convergence_order(np.maximum(0.7 ** np.arange(200), 1e-12)), [1, 0.7], rtol=0.01
    )
