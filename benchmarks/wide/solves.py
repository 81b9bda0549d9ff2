"""Each solver beside the same kind of method elsewhere, to one largest entry of the (projected) gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize

import jaxopt2 as jo
from benchmarks import solver_peers as peers
from benchmarks.solver_peers import jaxopt
from benchmarks.wide import Race

LOWER, UPPER, L1 = -0.2, 0.3, 0.05


def tolerance():
    return 1e-6 if jax.config.jax_enable_x64 else 1e-3


def robust(n):
    """A pseudo-Huber regression on correlated columns."""
    rng = np.random.default_rng(n)
    X = (rng.normal(size=(3 * n + 20, n)) + 0.3 * rng.normal(size=(3 * n + 20, 1))) * rng.uniform(0.5, 2, n)
    X, y = jnp.asarray(X), jnp.asarray(X @ rng.normal(size=n) / 3 + rng.standard_t(3, len(X)))
    return lambda b: jnp.mean(jnp.sqrt(1 + (X @ b - y) ** 2)) + 0.01 * b @ b


def lattice(n):
    """Pendulums in a row, coupled at two distances."""
    torque = jnp.asarray(np.random.default_rng(n).uniform(-0.6, 0.6, n))
    springs = lambda x: jnp.sum(3 * jnp.diff(x) ** 2) + jnp.sum((x[5:] - x[:-5]) ** 2)
    return lambda x: jnp.sum(1 - jnp.cos(x) + 0.1 * x**2 - torque * x) + springs(x)


def scipy_solver(method, fun, tol):
    gradient, hessian = jax.jit(jax.value_and_grad(fun)), jax.jit(jax.hessian(fun))
    product = jax.jit(lambda x, v: jax.jvp(jax.grad(fun), (x,), (v,))[1])
    wide = lambda function: lambda *a: jax.tree.map(lambda r: np.asarray(r, float), function(*a))
    extra = {"trust-exact": {"hess": wide(hessian)}, "trust-ncg": {"hessp": wide(product)}}.get(method, {})
    options = {"gtol": tol}
    solve = lambda x0: (
        scipy.optimize.minimize(wide(gradient), x0, (), method, True, options=options, **extra).x
    )
    return lambda x0: solve(np.asarray(x0, float))


def optimistix_solver(kind):
    def solve(fun, x0, tol):
        solver = kind(rtol=tol / 10, atol=tol / 10)
        return optimistix.minimise(
            lambda x, _: fun(x), solver, x0, max_steps=peers.MAX_STEPS, throw=False
        ).value

    return solve


def optimistix_newton(fun, x0, tol):
    """Undamped, so it only counts where it converges."""
    solver = optimistix.Newton(tol, tol)
    return optimistix.root_find(lambda x, _: jax.grad(fun)(x), solver, x0, max_steps=30, throw=False).value


def jaxopt_solver(kind, *arguments, **options):
    return lambda fun, x0, tol: (
        kind(fun, tol=tol, maxiter=2000, implicit_diff=False, **options).run(x0, *arguments).params
    )


# name: our method, the map whose fixed point is the answer, peers in JAX, scipy's method, and two problems
SMALL, MEDIUM, LARGE = (robust, 7), (robust, 120), (lattice, 30_000)
FREE = lambda x: x
METHODS = {
    "gradient_descent": (
        jo.gradient_descent(),
        FREE,
        {"jaxopt": jaxopt_solver(jaxopt.GradientDescent)},
        None,
        MEDIUM,
    ),
    "newton": (jo.newton(), FREE, {"optimistix": optimistix_newton}, "trust-exact", MEDIUM),
    "newton_cg": (jo.newton_cg(), FREE, {}, "trust-ncg", LARGE),
    "bfgs": (jo.bfgs(), FREE, {"optimistix": peers.optimistix_bfgs}, "BFGS", MEDIUM),
    "lbfgs": (
        jo.lbfgs(),
        FREE,
        {"optax": peers.optax_lbfgs, "optimistix": optimistix_solver(optimistix.LBFGS)},
        "L-BFGS-B",
        LARGE,
    ),
    "lbfgsb": (
        jo.lbfgsb(LOWER, UPPER),
        lambda x: jnp.clip(x, LOWER, UPPER),
        {"jaxopt": functools.partial(peers.jaxopt_lbfgsb, lower=LOWER, upper=UPPER)},
        "L-BFGS-B",
        LARGE,
    ),
    "proximal_gradient": (
        jo.proximal_gradient(jo.prox.l1(L1)),
        lambda x: jaxopt.prox.prox_lasso(x, L1),
        {"jaxopt": jaxopt_solver(jaxopt.ProximalGradient, L1, prox=jaxopt.prox.prox_lasso)},
        None,
        MEDIUM,
    ),
}


def update_loop(optimizer, fun, x0, done):
    """The loop that a user writes: one jitted step, and a test on the host."""

    @jax.jit
    def step(x, state):
        value, grad = jax.value_and_grad(fun)(x)
        updates, state = optimizer.update(grad, state, x, value=value, value_fn=fun)
        return x + updates, state, x, done(x, grad)

    return looping(step, x0, optimizer.init)


def optax_loop(fun, x0, done):
    optimizer, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(fun)

    @jax.jit
    def step(x, state):
        value, grad = value_and_grad(x, state=state)
        updates, state = optimizer.update(grad, state, x, value=value, grad=grad, value_fn=fun)
        return x + updates, state, x, done(x, grad)

    return looping(step, x0, optimizer.init)


def looping(step, x0, init):
    first = init(x0)

    def run():
        x, state = x0, first
        for _ in range(peers.MAX_STEPS):
            x, state, before, finished = step(x, state)
            if finished:
                break
        return before

    return run


def solver_races(name):
    method, project, rivals, in_scipy, large = METHODS[name]
    tol = tolerance()
    for make, n in (SMALL, large):
        fun, x0, size = make(n), jnp.zeros(n), f"{n:,}"
        residual = lambda x, grad: abs(x - project(x - grad)).max()
        error = lambda x: residual(x, jax.grad(fun)(jnp.asarray(x))) / (3 * tol)
        ours = lambda x0: jo.minimize(fun, x0, method, tol=tol).x
        theirs = {peer: functools.partial(solve, fun, tol=tol) for peer, solve in rivals.items()}
        bounds = (LOWER, UPPER) if name == "lbfgsb" else ()
        host = {}
        if in_scipy:
            host["scipy"] = (
                peers.scipy_lbfgsb(fun, tol, *bounds)
                if "L-" in in_scipy
                else scipy_solver(in_scipy, fun, tol)
            )
        on = lambda start, solvers: {peer: functools.partial(solve, start) for peer, solve in solvers.items()}
        jitted = lambda solvers: {peer: jax.jit(solve) for peer, solve in solvers.items()}
        yield Race("jit", size, on(x0, jitted({"ours": ours} | theirs) | host), error)
        yield Race("eager", size, on(x0, {"ours": ours} | (host or jitted(theirs))), error)
        if name == "lbfgs":
            done = lambda x, grad: residual(x, grad) <= tol
            yield Race(
                "update loop",
                size,
                {"ours": update_loop(method, fun, x0, done), "optax": optax_loop(fun, x0, done)},
                error,
            )
        if (make, n) == SMALL:
            starts = jnp.asarray(np.random.default_rng(0).uniform(LOWER, UPPER, (700 if theirs else 70, n)))
            batched = jitted({peer: jax.vmap(solve) for peer, solve in theirs.items()})
            batched |= {
                peer: lambda starts: np.array([*map(host["scipy"], starts)])
                for peer in host
                if name in ("newton", "newton_cg")
            }
            worst = lambda xs: jax.vmap(error)(xs).max()
            many = lambda starts: jo.minimize_many(fun, starts, method, tol=tol).x
            yield Race(
                "vmap", f"{n} × {len(starts)}", on(starts, {"ours": jax.jit(jax.vmap(ours))} | batched), worst
            )
            yield Race("minimize_many", f"{n} × {len(starts)}", on(starts, {"ours": many} | batched), worst)


def gradient_races():
    for make, n in (SMALL, MEDIUM):
        fun, x0, tol = make(n), jnp.zeros(n), tolerance()
        inner = lambda x, penalty: fun(x) + penalty @ x**2
        solver = optimistix.BFGS(rtol=tol / 10, atol=tol / 10)
        solvers = {
            "ours": lambda p: jo.minimize(inner, x0, args=(p,), tol=tol).x,
            "optimistix": lambda p: (
                optimistix.minimise(inner, solver, x0, p, max_steps=5000, throw=False).value
            ),
            "jaxopt": lambda p: jaxopt.LBFGS(inner, tol=tol).run(x0, p).params,
        }
        outer = lambda solve: jax.jit(jax.grad(lambda p: jnp.sum((solve(p) - 1) ** 2)))
        calls = {name: functools.partial(outer(solve), jnp.full(n, 0.05)) for name, solve in solvers.items()}
        error = lambda found: (
            jnp.linalg.norm(found - calls["optimistix"]()) / jnp.linalg.norm(found) / (100 * tol)
        )
        yield Race("jit", f"{n:,}", calls, error)


def scalar_races(name):
    fun, slope, tol = lambda x, a: jnp.cosh(x) - a * x, lambda x, a: jnp.sinh(x) - a, tolerance() / 10
    ours = {"bisection": (-3.0, 3.0), "secant": (0.0, 1.0), "newton": (1.0,)}[name]
    solver = optimistix.Bisection(tol, tol) if name == "bisection" else optimistix.Newton(tol, tol)
    options = dict(options=dict(lower=-3.0, upper=3.0) if name == "bisection" else {}, throw=False)
    solvers = {
        "ours": lambda a: getattr(jo.scalar, name)(fun, *ours, args=(a,), tol=tol).x,
        "optimistix": lambda a: optimistix.root_find(slope, solver, jnp.array(1.0), a, **options).value,
    }
    a = jnp.linspace(-4, 4, 30_000)
    calls = {peer: functools.partial(jax.jit(jax.vmap(solve)), a) for peer, solve in solvers.items()}
    yield Race("vmap", "30,000", calls, lambda x: abs(slope(x, a)).max() / (3 * tol))


def jobs():
    yield from ((f"minimize, {name}", functools.partial(solver_races, name)) for name in METHODS)
    yield "gradient of a solve", gradient_races
    yield from (
        (f"scalar.{name}", functools.partial(scalar_races, name))
        for name in ("bisection", "secant", "newton")
    )
