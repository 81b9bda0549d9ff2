"""Monte Carlo with the linearised chain as a control variate."""

from typing import Any

import jax

from jaxopt2.core import arrays, checks, settings, tree
from jaxopt2.core.tracing import foreign
from jaxopt2.core.tree import Array, PyTree
from jaxopt2.ensemble.estimate import Estimate
from jaxopt2.ensemble.simulate import simulate
from jaxopt2.ensemble.start import PerRun
from jaxopt2.optimizers.first_order import sgd
from jaxopt2.problems.finite_sum import FiniteSum
from jaxopt2.problems.local import Local
from jaxopt2.schedules import Rate
from jaxopt2.theory.moments import Chain


@settings.own()
def expected_error(problem: Any, x_star: PyTree, x0: PyTree, learning_rate: Rate, **options: Any) -> Estimate:
    """E‖x_t − x*‖² of SGD, as `simulate` estimates it but with far less variance. The options are `simulate`'s.

    Each run is coupled to the chain e ← e − α(c_i + H_i e) on the same rows, whose error is known exactly.
    Only the difference is averaged, so the estimate is unbiased for any loss. Its samples are not single
    runs' errors, so their quantiles mean nothing.

    >>> problem = jo.problems.logistic([[1.0], [1.0], [1.0]], [0, 1, 1])
    >>> error = jo.theory.expected_error(problem, [np.log(2)], [0.0], 0.01, steps=5000, runs=200)
    >>> round(float(error.mean[-1]), 3)
    0.005
    """
    if isinstance(x0, PerRun) or {"metrics", "resume"} & set(options):
        raise ValueError("expected_error needs a fixed x0, and takes neither metrics nor resume")
    local = Local(problem, x_star, "x_star")
    chain = Chain.exact(local, options.get("batch_size", 1), options.get("sampling", "iid"))
    start = arrays.as_params("x0", x0)
    checks.same_shape("x0", start, "x_star", local.params)
    centre = tree.cast_like(local.params, start)

    def paired_loss(pair: tuple[PyTree, PyTree], row: PyTree) -> Array:
        x, e = pair
        along = lambda at: jax.jvp(lambda x: problem.loss(x, row), (at,), (e,))[1]
        slope, bend = jax.jvp(along, (centre,), (e,))
        return problem.loss(x, row) + slope + bend / 2

    paired = FiniteSum.__new__(FiniteSum).replace(**vars(problem) | {"loss": foreign(paired_loss)})
    excess = lambda pair: tree.squared_norm(tree.subtract(pair[0], centre)) - tree.squared_norm(pair[1])
    both = (start, tree.subtract(start, centre))
    options["keep_final"] = False
    runs = simulate(paired, sgd(learning_rate), both, metrics={"excess": excess}, **options)
    known = chain.predict(local, x0, learning_rate, runs.steps, exact=False).error
    return runs["excess"].shifted(known).replace(name="error")
