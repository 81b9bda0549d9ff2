"""Line searches, orders of convergence, gradient flow and momentum, after the lecture notes of Miller
(Stockholm, 2021) and Rao (Purdue, 2019)."""

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot

import jaxopt2 as jo

jax.config.update("jax_enable_x64", True)
figure, axes = pyplot.subplots(2, 2, figsize=(11, 8), layout="constrained")
rosenbrock = jo.problems.rosenbrock

print("Rosenbrock from (−1.2, 1) to ‖∇g‖ ≤ 1e-4. The published counts include the start.")
search = dict(line_search=jo.line_search.wolfe(interpolate=False, initial_step=1.0))
methods = {
    "steepest descent": jo.gradient_descent(**search),
    "BFGS": jo.bfgs(rescale=False, **search),
    "Newton": jo.newton(**search),
}
fits = {
    name: jo.minimize(rosenbrock, [-1.2, 1], m, tol=1e-4, norm=2, history=True) for name, m in methods.items()
}
for name, fit in fits.items():
    print(f"{name:<17} {fit.steps + 1:>5} points, final error {np.linalg.norm(fit.x - 1):.2e}")
jo.plot.paths(rosenbrock, fits, axes[0, 0]).set_title("Rosenbrock")
jo.plot.convergence(fits, axes[0, 1], x_star=[1, 1]).set_title("Rosenbrock")

print("\nOrder of convergence on eˣ − 2x")
well = lambda x: jnp.exp(x) - 2 * x
for solve, starts in ((jo.scalar.bisection, (0, 1)), (jo.scalar.secant, (0, 1)), (jo.scalar.newton, (1,))):
    errors = abs(solve(well, *starts, history=True).history.x - np.log(2))
    print(f"{solve.__name__:<10} {jo.theory.convergence_order(errors).order:.2f}")

trough = lambda x: (x[0] ** 2 + 10 * x[1] ** 2) / 2
zigzag = jo.minimize(
    trough, [10, 1], jo.gradient_descent(line_search=jo.line_search.exact()), max_steps=20, history=True
)
flow = jo.gradient_flow(trough, [10, 1], np.linspace(0, 2, 40) ** 2, "backward_euler", substeps=10)
jo.plot.paths(trough, {"exact line search": zigzag, "gradient flow": flow}, axes[1, 0]).set_title(
    "Exact searches zig-zag"
)
jo.plot.wolfe(rosenbrock, [-1.2, 1], ax=axes[1, 1], longest=0.002).set_title(
    "The Wolfe conditions at Rosenbrock's start"
)

A, x0 = np.array([[2.0, 1], [1, 3]]), [1, -2]
quadratic = lambda x: x @ A @ x / 2
exact = jax.scipy.linalg.expm(-A) @ np.array(x0)
print("\nEuler's error at time 1, with 10, 20 and 40 steps")
for method in ("forward_euler", "backward_euler"):
    ends = [jo.gradient_flow(quadratic, x0, [1], method, substeps=k)[0] for k in (10, 20, 40)]
    print(f"{method:<15}", np.linalg.norm(np.array(ends) - exact, axis=1).round(7))

entropic = jo.proximal_point(1.0, jo.distances.entropy())
print(
    "\nOne entropy step:",
    jo.minimize(lambda x: x @ jnp.arange(1, 4), np.ones(3) / 3, entropic, max_steps=1).x,
)

print("\nThe tenth iterate at rate 0.1")
optimizers = {
    "heavy ball": jo.heavy_ball(0.1, 0.9),
    "Nesterov": jo.nesterov(0.1, 0.9),
    "AdaGrad": jo.adagrad(0.1),
    "RMSProp": jo.rmsprop(0.1),
    "Adam": jo.adam(0.1),
}
for name, optimizer in optimizers.items():
    print(f"{name:<11}", jo.minimize(quadratic, x0, optimizer, max_steps=10, history=True).history.x[-1])
figure.savefig("notes_descent.png")
