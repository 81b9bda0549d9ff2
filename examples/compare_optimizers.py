"""SGD, heavy ball and Adam, each at its best step size, compared on the same random rows."""

import functools

import numpy as np

import jaxopt2 as jo

rng = np.random.default_rng(0)
X = rng.normal(size=(2000, 8)) * np.geomspace(0.3, 3, 8)
problem = jo.problems.logistic(X, X @ rng.normal(size=8) + rng.logistic(size=2000) > 0, l2=1e-3)
x0 = np.zeros(8)
options = dict(steps=2000, runs=256, batch_size=4, x_star=jo.minimize(problem, x0).x)
grid = {"learning_rate": np.geomspace(1e-4, 1, 17)}

factories = {"SGD": jo.sgd, "heavy ball": functools.partial(jo.heavy_ball, momentum=0.9), "Adam": jo.adam}
errors = {}
print("optimiser    best rate   E‖x − x*‖²        95% interval of the difference from SGD")
for name, make in factories.items():
    best = jo.sweep(problem, make, grid, x0, **options).best("error")
    # A new key: the runs that chose the rate would flatter it.
    errors[name] = jo.simulate(problem, make(**best), x0, key=1, **options)["error"]
    low, high = (errors[name] - errors["SGD"]).interval(0.95)
    print(
        f"{name:<12} {best['learning_rate']:<11.2g} {errors[name].summary():<17} {low[-1]:+.4f} to {high[-1]:+.4f}"
    )
