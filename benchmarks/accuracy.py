"""How often `jo.minimize` is right at its defaults, in float64, and what it spends beside scipy.

python -m benchmarks.accuracy nist FOLDER     the 27 NIST StRD nonlinear regression .dat files
python -m benchmarks.accuracy cutest FILE     JSON of sif2jax problem names with `f0` and `f_reached`
"""

import json
import re
import statistics
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.numpy import arctan, cos, exp, pi, sin

import jaxopt2 as jo


def saturation(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def gauss(b, x):
    return b[0] * exp(-b[1] * x) + sum(b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))


def lanczos(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def rational(b, x):
    top = len(b) // 2 + 1
    return jnp.polyval(b[:top][::-1], x) / (1 + x * jnp.polyval(b[top:][::-1], x))


def enso(b, x):
    waves = ((12, 1), (b[3], 4), (b[6], 7))
    return b[0] + sum(b[i] * cos(2 * pi * x / t) + b[i + 1] * sin(2 * pi * x / t) for t, i in waves)


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": saturation,
    "Chwirut1": chwirut,
    "Chwirut2": chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], gauss),
    **dict.fromkeys(["Hahn1", "Kirby2", "Thurber"], rational),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], lanczos),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x1, x2: b[0] - b[1] * x1 * exp(-b[2] * x2),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}


def nist_cases(folder):
    """(name, function, start, bounds, the lowest value, whether a point is right)"""
    for name, model in MODELS.items():
        lines = (Path(folder) / f"{name}.dat").read_text().splitlines()
        rows = np.array([line.split()[2:5] for line in lines[40:60] if re.match(r"\s*b\d+ =", line)], float)
        y, *x = np.loadtxt(lines[60:]).T
        y, certified = np.log(y) if name == "Nelson" else y, rows[:, 2]
        fun = lambda b, model=model, x=x, y=y: jnp.sum((model(b, *x) - y) ** 2)
        right = lambda b, certified=certified: np.allclose(b, certified, rtol=1e-4, atol=0)
        for start in (0, 1):
            yield f"{name}/{start + 1}", fun, rows[:, start], None, float(fun(certified)), right


def cutest_cases(file):
    import sif2jax

    for name, known in json.loads(Path(file).read_text())["problems"].items():
        problem = sif2jax.cutest.get_problem(name)
        fun = lambda x, problem=problem: problem.objective(jnp.asarray(x), problem.args)
        bounds = tuple(map(np.asarray, problem.bounds)) if known["kind"] != "unconstrained" else None
        lowest = known["f_reached"]
        goal = lowest + min(1e-7 * (known["f0"] - lowest), 1e-4 * max(1, abs(lowest)))
        right = lambda x, fun=fun, goal=goal, bounds=bounds: (
            fun(x) <= goal or is_local_minimum(fun, x, bounds)
        )
        yield name, fun, np.asarray(problem.y0, float), bounds, lowest, right


def is_local_minimum(fun, x, bounds):
    lower, upper = bounds or (-np.inf, np.inf)
    value, grad = jax.jit(jax.value_and_grad(fun))(x)
    if not np.abs(x - np.clip(x - grad, lower, upper)).max() <= 1e-6 * max(1, abs(value)):
        return False
    free = np.asarray((x > lower) & (x < upper))
    curvatures = np.linalg.eigvalsh(np.asarray(jax.jit(jax.hessian(fun))(x))[np.ix_(free, free)])
    return not free.any() or curvatures[0] >= -1e-8 * np.abs(curvatures).max()


def scipy_evaluations(fun, x0, bounds, goal, method):
    """Evaluations until an iterate's value is at most `goal`, with the stopping tests switched off."""
    compiled, calls, reached = jax.jit(jax.value_and_grad(fun)), [], []

    def evaluate(x):
        calls.append(None)
        return tuple(map(np.asarray, compiled(x)))

    def watch(intermediate_result):
        if intermediate_result.fun <= goal:
            reached.append(len(calls))
            raise StopIteration

    options = {"gtol": 0, "maxiter": 5000} | ({"ftol": 0} if method == "L-BFGS-B" else {})
    pairs = bounds and scipy.optimize.Bounds(*bounds)
    with np.errstate(all="ignore"):
        scipy.optimize.minimize(
            evaluate, x0, jac=True, method=method, bounds=pairs, callback=watch, options=options
        )
    return reached[0] if reached else np.inf


def score(cases):
    right, false_successes, spent = {}, [], {"BFGS": [], "L-BFGS-B": []}
    for name, fun, x0, bounds, lowest, is_right in cases:
        lower, upper = bounds or (None, None)
        x0 = x0 if bounds is None else np.clip(x0, lower, upper)
        goal, path = lowest + 1e-7 * (fun(x0) - lowest), []
        fit = jo.minimize(fun, x0, lower=lower, upper=upper, callback=path.append)
        right.setdefault("bounded" if bounds else "unconstrained", []).append(good := bool(is_right(fit.x)))
        false_successes += [name] if fit.success and not good else []
        if not (good and fit.success):
            status = jo.Status(int(fit.status)).name
            print(f"{name}: {'right' if good else 'wrong'}, {status}, value {fit.value:.8g} for {lowest:.8g}")
        ours = next((int(step.evaluations) for step in path if step.value <= goal), np.inf)
        for method in ["L-BFGS-B"] if bounds else spent:
            if max(ours, theirs := scipy_evaluations(fun, x0, bounds, goal, method)) < np.inf:
                spent[method].append((ours, theirs))
    for kind, flags in right.items():
        print(f"{kind}: {sum(flags)} of {len(flags)} right")
    print("false successes:", false_successes)
    for method, pairs in spent.items():
        ours, theirs = map(statistics.median, zip(*pairs))
        print(
            f"median evaluations where both reach the goal ({len(pairs)}): {ours}, scipy's {method} {theirs}"
        )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    score({"nist": nist_cases, "cutest": cutest_cases}[sys.argv[1]](sys.argv[2]))
