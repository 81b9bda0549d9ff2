"""What a user would pick instead of `jo.minimize`. Each stops at a largest gradient entry of `tol`."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize

with warnings.catch_warnings(action="ignore"):
    import jaxopt

MAX_STEPS = 20_000


def optax_lbfgs(fun, x0, tol):
    optimizer, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(fun)

    def step(carry):
        x, state = carry
        value, grad = value_and_grad(x, state=state)
        updates, state = optimizer.update(grad, state, x, value=value, grad=grad, value_fn=fun)
        return x + updates, state

    def running(carry):
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < MAX_STEPS) & (abs(grad).max() > tol))

    return jax.lax.while_loop(running, step, (x0, optimizer.init(x0)))[0]


def optimistix_bfgs(fun, x0, tol):
    """It tests the change in x and f, not the gradient. A tenth of `tol` gives about the same accuracy."""
    solver = optimistix.BFGS(rtol=tol / 10, atol=tol / 10)
    return optimistix.minimise(lambda x, _: fun(x), solver, x0, max_steps=MAX_STEPS, throw=False).value


def jaxopt_lbfgsb(fun, x0, tol, lower, upper):
    bounds = jnp.full_like(x0, lower), jnp.full_like(x0, upper)
    return jaxopt.LBFGSB(fun, tol=tol, maxiter=200, implicit_diff=False).run(x0, bounds).params


def scipy_lbfgsb(fun, tol, lower=None, upper=None):
    """A solver of (x0, *args), with the objective compiled once."""
    compiled = jax.jit(jax.value_and_grad(fun))
    bounds = None if lower is None else scipy.optimize.Bounds(lower, upper)
    options = {"ftol": 0, "gtol": tol, "maxiter": MAX_STEPS, "maxfun": 10 * MAX_STEPS}

    def evaluate(x, *args):
        value, grad = compiled(x, *args)
        return float(value), np.asarray(grad)

    def solve(x0, *args):
        return scipy.optimize.minimize(
            evaluate, np.asarray(x0), args, "L-BFGS-B", True, bounds=bounds, options=options
        ).x

    return solve
