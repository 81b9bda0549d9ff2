"""How far is SGD from the optimum, on average? Logistic regression on a million rows, three step sizes."""

import time

import numpy as np

import jaxopt2 as jo

# Ten observations from Miller's lecture notes, each repeated 100,000 times.
u = np.tile([0, 0, 0, 0.1, 0.1, 0.3, 0.3, 0.9, 0.9, 0.9], 100_000)
y = np.tile([0, 0, 1, 0, 1, 1, 1, 0, 1, 1], 100_000)
problem = jo.problems.logistic(np.column_stack([np.ones_like(u), u]), y)
x0, x_star = [-0.2, 1.0], [-0.00935985, 1.26282343]

steps, runs = 100_000, 4096
record = np.geomspace(10, steps, 80).round()
ensembles = {}
print(f"{runs} runs of {steps:,} steps on {problem.n:,} rows\n")
print("step size   E‖x − x*‖²   95% interval           seconds")
for rate in (0.0006, 0.002, 0.006):
    began = time.perf_counter()
    ensemble = jo.simulate(problem, jo.sgd(rate), x0, steps=steps, runs=runs, x_star=x_star, record=record)
    error, seconds = ensemble["error"], time.perf_counter() - began
    low, high = error.interval(0.95)
    print(f"{rate:<11} {error.mean[-1]:<12.6f} {low[-1]:.6f} to {high[-1]:.6f}   {seconds:.1f}")
    ensembles[f"step size {rate}"] = ensemble

ax = jo.plot.expected_error(ensembles)
ax.set_title(f"A larger step falls sooner, to a higher floor ({runs} runs each)")
ax.figure.savefig("expected_error.png", dpi=120)
print("\nWrote expected_error.png")
