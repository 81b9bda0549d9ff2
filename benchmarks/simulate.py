"""`jo.simulate` beside optax under vmap(scan) and a hand-written numba kernel, in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt2 as jo
from benchmarks.objectives import logistic_data
from benchmarks.sgd_peers import logistic_loss, numba_ensemble, optax_ensemble
from benchmarks.timing import race, row, summarise, table

RATE = 0.01
SHAPES = [  # n, p, runs, batch
    (1000, 2, 4096, 1),
    (1_000_000, 2, 4096, 1),
    (10_000, 8, 2048, 1),
    (10_000, 20, 1024, 1),
    (10_000, 100, 256, 16),
    (5000, 3, 1001, 4),
    (5000, 5, 777, 16),
    (20_000, 13, 3001, 2),
    (10_000, 20, 555, 4),
    (10_000, 32, 999, 1),
    (10_000, 50, 333, 8),
    (10_000, 77, 1234, 1),
]


def contest(problem, loss, ours, theirs, x0, runs, batch, steps, by_hand=None):
    """Nanoseconds per step of one run, and our first call's extra seconds."""
    contenders = {
        "ours": lambda: (
            jo.simulate(problem, ours, x0, steps=steps, runs=runs, batch_size=batch, progress=False).final
        ),
        "in loop": optax_ensemble(loss, problem.data, theirs, x0, steps, runs, batch, predrawn=False),
        "pre-drawn": optax_ensemble(loss, problem.data, theirs, x0, steps, runs, batch, predrawn=True),
    } | ({"numba": by_hand} if by_hand else {})
    if runs == 1:
        del contenders["in loop"]  # a hundred times slower
    best, first, finals = race(contenders, rounds=3)
    if runs > 1:  # equal accuracy: the mean loss of the final points agrees within Monte Carlo error
        losses = {k: jax.lax.map(problem, jax.tree.map(lambda a: a[:64], x)) for k, x in finals.items()}
        for value in losses.values():
            assert abs(value.mean() - losses["ours"].mean()) <= value.std() + losses["ours"].std() + 1e-6
    times = {name: t / steps / runs * 1e9 for name, t in best.items()}
    return times, min(times["pre-drawn"], times.get("in loop", np.inf)), first["ours"] - best["ours"]


def built_in():
    table(
        "Logistic regression, ns per step",
        "n, p, runs, batch",
        "jaxopt2",
        "optax",
        "numba",
        "vs optax",
        "vs numba",
        "compile, s",
    )
    over_optax, over_numba = [], []
    for n, p, runs, batch in [*SHAPES, (1000, 2, 1, 1)]:
        (X, y), x0 = logistic_data(n, p), np.zeros(p, "float32")
        steps = min(int(3e8 / (runs * batch * (p + 10))), 4_000_000)
        by_hand = lambda: numba_ensemble(X, y, x0, np.float32(RATE), steps, runs, batch)
        problem = jo.problems.logistic(X, y)
        t, peer, compiling = contest(
            problem, logistic_loss, jo.sgd(RATE), optax.sgd(RATE), x0, runs, batch, steps, by_hand
        )
        ratios = peer / t["ours"], t["numba"] / t["ours"]
        row(f"{n}, {p}, {runs}, {batch}", t["ours"], peer, t["numba"], *ratios, compiling)
        if runs > 1:
            over_optax.append(ratios[0])
            over_numba.append(ratios[1])
    summarise("Ensembles against optax", over_optax)
    summarise("Ensembles against numba", over_numba)


def huber(w, row):
    return optax.huber_loss(row[0] @ w, row[1])


def network(params, row):
    hidden = jnp.tanh(row[0] @ params["w1"] + params["b1"])
    return (hidden @ params["w2"] - row[1]) ** 2


def users_own():
    table("Users' own code, ns per step", "job", "jaxopt2", "optax", "vs optax", "compile, s")
    rng = np.random.default_rng(0)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape) / 3, "float32")
    weights = {"w1": normal(8, 16), "b1": normal(16), "w2": normal(16)}
    sgd, adam = (jo.sgd(RATE), optax.sgd(RATE)), (jo.adam(RATE), optax.adam(RATE))
    jobs = {
        "own logistic loss, p = 2": (logistic_loss, 2, sgd, jnp.zeros(2), 4096, 1, 10_000),
        "own Huber loss, p = 10, batch 4": (huber, 10, sgd, jnp.zeros(10), 1000, 4, 5000),
        "jo.adam, p = 8": (logistic_loss, 8, adam, jnp.zeros(8), 2048, 1, 5000),
        "optax.adam, p = 8": (logistic_loss, 8, (adam[1], adam[1]), jnp.zeros(8), 2048, 1, 5000),
        "8-16-1 network, SGD": (network, 8, sgd, weights, 512, 1, 5000),
        "8-16-1 network, Adam, batch 8": (network, 8, adam, weights, 512, 8, 1000),
    }
    for name, (loss, p, optimizers, x0, runs, batch, steps) in jobs.items():
        problem = jo.FiniteSum(loss, logistic_data(10_000, p))
        t, peer, compiling = contest(problem, loss, *optimizers, x0, runs, batch, steps)
        row(name, t["ours"], peer, peer / t["ours"], compiling)


if __name__ == "__main__":
    built_in()
    users_own()
