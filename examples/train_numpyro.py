"""numpyro's SVI on Spector and Mazzeo's grades, from statsmodels.

A first-order method fits a normal approximation to the posterior. A line search needs an objective that is the same
at each evaluation, so L-BFGS and Newton-CG find the mode.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import statsmodels.api as sm
from numpyro.infer import SVI, Trace_ELBO, autoguide

import jaxopt2 as jo

data = sm.datasets.spector.load_pandas()
X, y = sm.add_constant((data.exog - data.exog.mean()) / data.exog.std()).to_numpy(), data.endog.to_numpy()
key, elbo = jax.random.key(0), Trace_ELBO()


def model():
    b = numpyro.sample("b", dist.Normal(0, 100).expand([X.shape[1]]).to_event())
    numpyro.sample("y", dist.Bernoulli(logits=X @ b), obs=y)


def fit(guide, optimizer, steps):
    return np.asarray(
        guide.median(SVI(model, guide, optimizer, elbo).run(key, steps, progress_bar=False).params)["b"]
    )


reference = sm.Logit(y, X).fit(disp=0)
print("statsmodels:", reference.params.round(2))

centre = fit(autoguide.AutoNormal(model), jo.adam(jo.schedules.power(1.0, 20, 0.7)), 3000)
print("Adam, posterior mean:", centre.round(2))
assert np.all(abs(centre - reference.params) < reference.bse)

for name, factory in {"L-BFGS": jo.lbfgs, "Newton-CG": jo.newton_cg}.items():
    guide = autoguide.AutoDelta(model)
    # The optimiser sees unconstrained parameters. Here they are the model's own.
    mode = fit(guide, factory(value_fn=lambda params, guide=guide: elbo.loss(key, params, model, guide)), 30)
    print(f"{name}, posterior mode:", mode.round(2))
    assert np.allclose(mode, reference.params, atol=0.01)
