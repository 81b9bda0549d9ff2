"""Any optax optimiser means what optax says, and ours mean the same anywhere in a chain."""

import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization, traverse_util
from numpy.testing import assert_allclose
from optax import contrib

import jaxopt2 as jo
from tests.references import A_START, TINY_STAR, A, descend, tiny

STEPS, BATCH, RUN = 7, 3, 1
sgd, ascent = optax.sgd(0.05, 0.5), optax.chain(contrib.normalize(), optax.sgd(0.01))
every_other = lambda step: step % 2 == 0
REQUIRED = dict(
    adv_optimizer=ascent, base_optimizer=sgd, fast_optimizer=sgd, inner=sgd, optimizer=sgd, clipping=0.5, decay=0.9,
    eta=0.01, freeze_mask={"w": False, "b": True}, gamma=0.5, l2_norm_clip=0.7, learning_rate=0.05,
    mask={"w": True, "b": False}, max_backtracking_steps=9, max_consecutive_errors=3, max_delta=0.3,
    max_linesearch_steps=9, max_norm=0.5, measure=lambda g: {"size": optax.tree.norm(g)}, measure_name="size",
    measures={"size": optax.tree.norm}, noise_multiplier=0.3, param_labels={"w": "a", "b": "b"},
    should_transform_fn=every_other, slow_step_size=0.5, step_size=-0.05, step_size_fn=lambda t: -0.1 / (1 + t),
    sync_period=3, threshold=0.5, transforms={"a": sgd, "b": optax.adam(0.1)}, tx=sgd,
)  # fmt: skip
SPECIAL = {
    "adadelta": lambda: optax.adadelta(1.0),
    "chain": lambda: optax.chain(optax.clip(1.0), sgd),
    "named_chain": lambda: optax.named_chain(("clip", optax.clip(1.0)), ("sgd", sgd)),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.1),
    "stateless": lambda: optax.stateless(lambda g, _: optax.tree.scale(-0.1, g)),
    "stateless_with_tree_map": lambda: optax.stateless_with_tree_map(lambda g, _: -0.1 * g),
    "measure_with_ema": lambda: optax.measure_with_ema(lambda g: optax.tree.scale(-0.1, g), 0.9),
    "scale_by_muon": lambda: optax.masked(
        contrib.scale_by_muon(
            weight_dimension_numbers=lambda p: jax.tree.map(lambda _: contrib.MuonDimensionNumbers(), p)
        ),
        REQUIRED["mask"],
    ),
    "MultiSteps": lambda: optax.MultiSteps(optax.polyak_sgd(0.1), 2),
    "opaque sam": lambda: contrib.sam(sgd, ascent, 3, opaque_mode=True),
    "chained sam": lambda: optax.chain(optax.clip(1.0), contrib.sam(sgd, ascent, opaque_mode=True)),
    "chained sophia": lambda: optax.chain(optax.clip(1.0), contrib.sophia(0.05, update_interval=1)),
    "chained dpsgd": lambda: optax.chain(
        contrib.differentially_private_aggregate(0.7, 0.3, 5), optax.adam(0.1)
    ),
    "chained lookahead": lambda: optax.chain(optax.clip(1.0), optax.lookahead(sgd, 3, 0.5)),
    "chained schedule_free": lambda: optax.chain(optax.clip(1.0), contrib.schedule_free_adamw(0.1)),
}
REFUSED = {"monitor"}  # its state changes shape at the first update


def factories():
    for module in (optax, contrib):
        for name, factory in vars(module).items():
            if not inspect.isfunction(factory) or name.startswith(("_", "inject_stateful")):
                continue
            signature = inspect.signature(factory)
            returns = signature.return_annotation
            is_other = "moment" in name or name.endswith(("root", "eval_params"))
            if "Transformation" in str(returns) or (returns is signature.empty and not is_other):
                needed = [key for key, p in signature.parameters.items() if p.default is p.empty]
                seed = {"key": 5} if "key" in signature.parameters else {}
                yield (
                    name,
                    lambda f=factory, needed=needed, seed=seed: f(**{k: REQUIRED[k] for k in needed}, **seed),
                )


FACTORIES = dict(factories()) | SPECIAL


def documented_loop(name, optimizer, problem, params):
    """What optax's pages show for each, with the rows and keys of one run."""
    is_key = lambda a: jnp.issubdtype(a.dtype, jax.dtypes.prng_key) or a.dtype == jnp.uint32
    rekey = lambda a: jo.sampling.optimizer_key(0, RUN, a) if is_key(jnp.asarray(a)) else a
    params = optax.LookaheadParams.init_synced(params) if "lookahead" in name else params
    state = jax.tree.map(rekey, optimizer.init(params))

    @jax.jit
    def step(params, state, rows):
        loss = lambda p: jax.vmap(problem.loss, (None, 0))(p, rows).mean()
        value, grads = jax.value_and_grad(loss)(params.fast if "lookahead" in name else params)
        extra = {}
        if "sam" in name:
            extra = dict(grad_fn=jax.grad(lambda p, _: loss(p)))
        elif "sophia" in name or "hutchinson" in name:
            extra = dict(obj_fn=loss)
        elif "dpsgd" in name or "private" in name:
            grads = jax.vmap(jax.grad(problem.loss), (None, 0))(params, rows)
        elif isinstance(optimizer, optax.GradientTransformationExtraArgs | optax.MultiSteps):
            extra = dict(value=value, grad=grads, value_fn=loss)
        updates, state = optimizer.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    for rows in jo.sampling.indices(0, RUN, problem.n, STEPS, BATCH):
        params, state = step(params, state, problem.data[rows])
    if "schedule_free" in name:
        return contrib.schedule_free_eval_params(state[1] if "chained" in name else state, params)
    return params.slow if "lookahead" in name else params


@pytest.mark.slow
@pytest.mark.parametrize("name", FACTORIES)
def test_simulate_equals_the_documented_loop(name, x64):
    rng = np.random.default_rng(0)
    loss = lambda p, row: jnp.sum((jnp.tanh(row[:3] @ p["w"] + p["b"]) - row[3:]) ** 2)
    problem, x0 = (
        jo.FiniteSum(loss, rng.normal(size=(9, 5))),
        {"w": rng.normal(size=(3, 2)) / 3, "b": np.ones(2) / 5},
    )
    run = lambda: jo.simulate(problem, FACTORIES[name](), x0, steps=STEPS, runs=2, batch_size=BATCH).final
    if name in REFUSED:
        with pytest.raises(ValueError, match=f"(?i)optimizer .*{name}"):
            run()
        return
    expected = documented_loop(name, FACTORIES[name](), problem, jax.device_put(x0))
    jax.tree.map(
        lambda ours, theirs: assert_allclose(ours[RUN], theirs, rtol=1e-5, atol=1e-7), run(), expected
    )


def test_the_walk_finds_the_factories():
    assert len(FACTORIES) > 120 and {"adam", "dog", "dpsgd", "sophia", "lookahead"} <= FACTORIES.keys()


def test_what_cannot_be_run_is_named():
    with pytest.raises(ValueError, match="method .*dpsgd"):
        jo.minimize(tiny(), [0, 0], contrib.dpsgd(0.1, 1.0, 0.0, 0))
    with pytest.raises(TypeError, match=r"optimizer \(SAM"):
        jo.simulate(tiny(), contrib.sam(optax.lbfgs(), ascent), [0, 0], steps=1, runs=1)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.chain(jo.nesterov(0.1, 0.9), jo.averaged(optax.identity())), "two links"),
        (optax.masked(optax.flatten(jo.nesterov(0.1, 0.9)), {"a": True, "b": False}), "flatten"),
    ],
)
def test_a_point_that_cannot_be_known_is_refused(optimizer, message):
    problem = jo.FiniteSum(lambda p, row: (p["a"] + p["b"] - row) ** 2, [1.0])
    with pytest.raises(ValueError, match=f"optimizer .*{message}"):
        jo.simulate(problem, optimizer, {"a": 0.0, "b": 0.0}, steps=1, runs=1)


def test_lookaheads_pair_is_not_a_start():
    problem, pair = jo.FiniteSum(lambda p, row: (p.fast - row) ** 2, [1.0]), optax.LookaheadParams(0.0, 0.0)
    with pytest.raises(ValueError, match="x0 must be the plain"):
        jo.simulate(problem, optax.lookahead(sgd, 2, 0.5), pair, steps=1, runs=1)


@pytest.mark.parametrize(
    "method",
    [
        optax.lookahead(optax.sgd(0.1), 5, 0.5),
        contrib.schedule_free_sgd(0.1),
        contrib.sophia(0.05, gamma=1.0),
    ],
    ids=["lookahead", "schedule_free", "sophia"],
)
def test_minimize_follows_the_same_conventions(method):
    assert_allclose(jo.minimize(tiny(), [0, 0], method, tol=1e-3).x, TINY_STAR, atol=2e-3)


def langevin(store, load):
    def update(grads, key, params=None):
        key, own = jax.random.split(load(key))
        return -0.1 * (grads + jax.random.normal(own, grads.shape)), store(key)

    return optax.GradientTransformation(lambda _: store(jax.random.key(0)), update)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.noisy_sgd(0.1, eta=1.0, gamma=0.0, key=0),
        contrib.dpsgd(0.1, 1e3, 1e-3, 0),
        optax.chain(optax.add_noise(0.5, 0.0, 0), optax.add_noise(0.5, 0.0, 1), jo.sgd(0.1)),
        langevin(jax.random.key_data, jax.random.wrap_key_data),
        optax.apply_if_finite(langevin(jax.random.key_data, lambda raw: raw), 1),
    ],
    ids=["noisy_sgd", "dpsgd", "two keys", "key data", "raw key in a branch"],
)
def test_each_run_has_its_own_optimiser_noise(optimizer):
    """x ← x − 0.1(2x + ξ) has variance 0.01 / 0.36."""
    problem = jo.problems.least_squares([[1.0]], [0.0])
    run = lambda **options: jo.simulate(problem, optimizer, [0.0], steps=100, x_star=[0.0], **options)
    many = run(runs=4000)
    assert abs(many["error"].mean[-1] - 1 / 36) < 4 * many["error"].stderr[-1] and not many.diverged.any()
    assert_allclose(jax.jit(lambda: run(runs=3).final)(), many.final[:3], atol=1e-5)
    assert abs(np.corrcoef(run(runs=4000, key=1).final[:, 0], many.final[:, 0])[0, 1]) < 0.1


def kicked(key, wrap):
    """Its first step is what `init` drew."""

    def init(params):
        first, second = jax.random.split(key())
        return jax.random.normal(first), jax.random.normal(second)

    return optax.GradientTransformation(
        wrap(init), lambda g, state, params=None: (state[0] - state[1], state)
    )


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.parametrize("wrap", [lambda init: init, jax.jit], ids=["plain", "jit"])
def test_each_run_has_its_own_draws_in_init(make, wrap):
    problem = jo.FiniteSum(lambda x, row: x * row, [1.0])
    final = jo.simulate(problem, kicked(lambda: make(3), wrap), 0.0, steps=1, runs=4000).final
    assert np.var(final) == pytest.approx(2, rel=0.1)
    first, second = (jo.sampling.optimizer_key(0, 7, own) for own in jax.random.split(make(3)))
    assert_allclose(final[7], jax.random.normal(first) - jax.random.normal(second), rtol=1e-5)


def test_draws_in_init_that_cannot_be_reached_are_refused():
    hidden = lambda init: lambda x: jax.lax.cond(x < 1, init, lambda x: (x, x), x)
    problem = jo.FiniteSum(lambda x, row: x * row, [1.0])
    with pytest.raises(ValueError, match="optimizer's init makes a key"):
        jo.simulate(problem, kicked(lambda: jax.random.key(0), hidden), 0.0, steps=1, runs=2)


def test_a_noisy_solve_is_the_same_alone_or_as_one_of_many():
    options = dict(method=optax.noisy_sgd(0.05, key=0), max_steps=20)
    many = jo.minimize_many(tiny(), np.eye(2), **options)
    assert_allclose(many.x[1], jo.minimize(tiny(), [0, 1], **options).x, rtol=1e-5)


def test_a_counter_is_not_taken_for_a_key():
    count = lambda grads, n, params=None: ((n + 1).astype(float), n + 1)
    counter = optax.GradientTransformation(lambda _: jnp.zeros(2, jnp.uint32), count)
    assert jo.simulate(tiny(), counter, [0, 0], steps=3, runs=2).final.tolist() == [[6, 6]] * 2


def test_noise_that_all_runs_would_share_is_refused():
    noise = lambda t: jax.random.normal(jax.random.fold_in(jax.random.key(0), t), (2,))
    closed_over = optax.GradientTransformation(lambda _: 0, lambda g, t, params=None: (noise(t) - g, t + 1))
    with pytest.raises(ValueError, match="optimizer draws .* not in its state"):
        jo.simulate(tiny(), closed_over, [0, 0], steps=3, runs=2)
    seeded = jo.FiniteSum(lambda x, row: jnp.sum((x - row * noise(0)) ** 2), [1.0])
    with pytest.raises(ValueError, match="optimizer draws .* not in its state"):
        jo.simulate(seeded, closed_over, [0, 0], steps=3, runs=2)
    with pytest.raises(ValueError, match='optimizer has an "rbg" key'):
        jo.simulate(tiny(), optax.noisy_sgd(0.1, key=jax.random.key(0, impl="rbg")), [0, 0], steps=3, runs=2)
    assert_allclose(jo.simulate(seeded, optax.lbfgs(), [0, 0], steps=3, runs=2).final[1], noise(0), rtol=1e-4)


quadratic = lambda x: x @ A @ x / 2
REPORTING = {
    "nesterov": lambda rate: jo.nesterov(rate, 0.9),
    "averaged": lambda rate: jo.averaged(jo.sgd(rate)),
    "both": lambda rate: jo.averaged(jo.nesterov(rate, 0.5), start=4),
    "adaptive": lambda rate: jo.adaptive(rate, 0.7, 0.4),
    "proximal": lambda rate: jo.proximal_gradient(jo.prox.l1(0.0), False, learning_rate=rate),
}


@pytest.mark.parametrize("rate", [0.05, optax.linear_schedule(0.1, 0.01, 9)], ids=["constant", "schedule"])
@pytest.mark.parametrize("name", REPORTING)
def test_the_reported_point_when_a_later_link_rescales(name, rate, x64):
    chained = optax.chain(REPORTING[name](1.0), optax.scale_by_learning_rate(rate, flip_sign=False))
    pair = chained, REPORTING[name](rate)
    for steps in (1, 12):
        assert_allclose(*(jo.iterate(*descend(o, quadratic, A_START, steps)[::-1]) for o in pair), rtol=1e-9)
    assert_allclose(*(jo.simulate(tiny(), o, [0, 0], steps=70, runs=4).final for o in pair), rtol=1e-9)


def test_textbook_nesterov_with_a_changing_rate(x64):
    rate, x, d = lambda t: 0.1 / (1 + t), A_START, 0
    for t in range(8):
        d = 0.9 * d - rate(t) * A @ (x + 0.9 * d)
        x = x + d
    params, state = descend(
        optax.chain(optax.scale_by_schedule(rate), jo.nesterov(1.0, 0.9)), quadratic, A_START, 8
    )
    assert_allclose(jo.iterate(state, params), x, rtol=1e-6)


def test_an_average_is_of_the_points_that_were_visited(x64):
    later = optax.chain(optax.clip(0.1), optax.keep_params_nonnegative())
    path = [descend(optax.chain(jo.sgd(0.3), later), quadratic, abs(A_START), t)[0] for t in range(1, 16)]
    params, state = descend(optax.chain(jo.averaged(jo.sgd(0.3)), later), quadratic, abs(A_START), 15)
    assert_allclose(jo.iterate(state, params), np.mean(path, axis=0), rtol=1e-12)


@pytest.mark.parametrize("name", REPORTING)
def test_the_reported_point_of_flattened_parameters(name, x64):
    fun, x0 = lambda p: quadratic(jnp.stack([p["a"], p["b"][0]])), {"a": A_START[0], "b": A_START[1:]}
    flat, plain = (
        descend(o, fun, x0, 5) for o in (optax.flatten(REPORTING[name](0.1)), REPORTING[name](0.1))
    )
    jax.tree.map(assert_allclose, jo.iterate(*flat[::-1]), jo.iterate(*plain[::-1]))


def ten_more(optimizer, params, state):
    for _ in range(10):
        updates, state = optimizer.update(jax.grad(quadratic)(params), state, params)
        params = params + updates
    return params, state


@pytest.mark.parametrize("name", [*REPORTING, "adam"])
def test_states_that_version_0_2_saved_go_on_after_the_upgrade_step(name):
    """The files hold the params and the state after ten updates."""
    optimizer, x0 = REPORTING.get(name, jo.adam)(0.1), jnp.asarray(A_START)
    stored = serialization.msgpack_restore(
        (Path(__file__).parent / "stored/states-0.2.msgpack").read_bytes()
    )[name]
    flatten = lambda tree: traverse_util.flatten_dict(tree, keep_empty_nodes=True)
    blank = optimizer.init(x0)
    merged = traverse_util.unflatten_dict(
        flatten(serialization.to_state_dict(blank)) | flatten(stored["state"])
    )
    restored, fresh = (
        (stored["params"], serialization.from_state_dict(blank, merged)),
        ten_more(optimizer, x0, blank),
    )
    for pair in ((restored, fresh), (ten_more(optimizer, *restored), ten_more(optimizer, *fresh))):
        assert_allclose(*(jo.iterate(state, params) for params, state in pair), rtol=1e-4)
    if name == "adam":
        serialization.from_state_dict(blank, stored["state"])  # unchanged
