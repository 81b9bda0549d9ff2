"""Follow a drifting parameter with SGD. A constant rate keeps up; a decaying one falls behind."""

import jax

import jaxopt2 as jo

drift, noise = 0.01, 1.0
target = lambda step: drift * step
stream = jo.Stream(
    lambda x, y: (x - y) ** 2 / 2, lambda key, step: target(step) + noise * jax.random.normal(key)
)
options = dict(steps=2000, runs=2000, x_star=target, record=200)

ensembles = {}
print("rate    simulated        theory")
for rate in (0.02, 0.07, 0.3):
    ensembles[f"rate {rate}"] = runs = jo.simulate(stream, jo.sgd(rate), 0.0, **options)
    steady = (drift / rate) ** 2 + rate * noise**2 / (2 - rate)  # lag² + variance
    print(f"{rate:<7} {runs['error'].summary():<16} {steady:.4f}")
ensembles["rate 1/(1 + t)"] = jo.simulate(stream, jo.sgd(jo.schedules.harmonic(1)), 0.0, **options)
jo.plot.expected_error(ensembles).figure.savefig("tracking.png")
