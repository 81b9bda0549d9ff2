"""The tables and experiments on SGD in Miller's lecture notes (Stockholm, 2021)."""

import jax
import numpy as np
from matplotlib import pyplot
from scipy import stats

import jaxopt2 as jo
from jaxopt2 import theory

jax.config.update("jax_enable_x64", True)
figure, axes = pyplot.subplots(2, 2, figsize=(11, 8), layout="constrained")
rates = [0.0006, 0.002, 0.006]

print(
    "Theorem 2 with s* = 0.5, m = 2, L_max = 2, from an error of 1\nrate     floor      t = 1000   as printed"
)
given = theory.Constants(m=2, L_max=2, s_star=0.5, certified=True)
for rate in rates:
    at_1000, floor = theory.distance_bound(given, rate, [1000, 10**9], 1.0)
    print(
        f"{rate:<8} {floor:<10.6f} {at_1000:<10.6f} {theory.distance_bound(given, rate, 1000, 1.0, loose=True):.6f}"
    )
jo.plot.bounds(given, rates, 5000, 1.0, axes[0, 0])

print("\nThe Corollary\nε         steps    rate")
for epsilon in 1e-5 * 2.0 ** np.arange(9):
    plan = theory.plan(given, epsilon, 1.0)
    print(f"{epsilon:<9.3g} {plan.steps:<8} {plan.learning_rate:.5f}")

print("\nA straight line through four points, from (0, 0)")
line, start, best = (
    jo.problems.least_squares([[1, -1], [1, 0], [1, 1], [1, 2]], [0, 1, 1, 3]),
    [0, 0],
    [0.8, 0.9],
)
known, gap = theory.constants(line, best), line(start) - line(best)
squares = np.sum(jax.vmap(jax.grad(line.loss), (None, 0))(np.zeros(2), line.data) ** 2, axis=1)
slope = np.sum(jax.grad(line)(np.zeros(2)) ** 2)
print(known, f"\n‖∇g_i‖² = {squares}, ‖∇g‖² = {slope}")
lemmas = theory.lemma1(known, 0.05, slope, squares.mean()), theory.lemma2(known, 0.05, slope)
print("First step at 0.05: Lemma 1 {:.6f}, Lemma 2 {:.6f}".format(*lemmas))
for name, rate in {"Theorem 1": 0.02, "Theorem 3": jo.schedules.harmonic(1, 40)}.items():
    exact = theory.predict(line, best, start, rate, 100).gap
    print(f"{name} at step 100: {theory.gap_bound(known, rate, 100, gap):.6f}, exact {exact:.6f}")
grid = {"learning_rate": np.geomspace(1e-3, 2, 23)}
jo.plot.sweep(jo.sweep(line, jo.sgd, grid, start, steps=500, runs=500, x_star=best), axes[0, 1])
axes[0, 1].set_title("A straight line through four points")

print("\nLogistic regression (Problem 1.3)")
u = [0, 0, 0, 0.1, 0.1, 0.3, 0.3, 0.9, 0.9, 0.9]
problem, x0 = (
    jo.problems.logistic(np.column_stack([np.ones(10), u]), [0, 0, 1, 0, 1, 1, 1, 0, 1, 1]),
    [-0.2, 1.0],
)
x_star = jo.minimize(problem, x0).x
print(
    f"x* = {x_star}",
    theory.constants(problem, x_star),
    "\nrate     steps     predicted   the notes' run   its tail probability",
)
for rate, steps, end in [
    (0.002, 10**5, [-0.014, 1.195]),
    (0.0006, 10**5, [-0.02, 1.239]),
    (0.0006, 10**6, [-0.007, 1.248]),
]:
    predicted = theory.predict(problem, x_star, x0, rate, steps)
    miss = end - predicted.mean
    tail = stats.chi2(2).sf(miss @ np.linalg.solve(predicted.covariance, miss))
    print(
        f"{rate:<8} {steps:<9} {predicted.error:<11.6f} {np.sum((np.array(end) - x_star) ** 2):<16.5f} {tail:.2f}"
    )
options = dict(steps=100_000, runs=500, x_star=x_star, record=np.geomspace(10, 100_000, 60).round())
clouds = {f"step size {rate}": jo.simulate(problem, jo.sgd(rate), x0, **options) for rate in reversed(rates)}
jo.plot.against_theory(clouds["step size 0.002"], problem, x_star, x0, 0.002, axes[1, 0]).set_title(
    "Logistic, step size 0.002"
)
jo.plot.paths(problem, clouds, axes[1, 1]).set_title("Where runs are after 100,000 steps")
figure.savefig("notes_sgd.png")
