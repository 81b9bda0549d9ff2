"""An equinox model on scikit-learn's digits. The optimiser is an argument of the compiled step."""

import equinox as eqx
import jax
import optax
from sklearn.datasets import load_digits

import jaxopt2 as jo

images, labels = load_digits(return_X_y=True)
train, test = (images[:1400] / 16, labels[:1400]), (images[1400:] / 16, labels[1400:])
start, skeleton = eqx.partition(
    eqx.nn.MLP(64, 10, 16, 1, jax.nn.tanh, key=jax.random.key(0)), eqx.is_inexact_array
)


def logits(params, images):
    return jax.vmap(eqx.combine(params, skeleton))(images)


@jax.jit
def step(optimizer, params, state, images, labels):
    def loss(params):
        errors = optax.softmax_cross_entropy_with_integer_labels(logits(params, images), labels)
        return errors.mean() + 1e-4 * optax.tree.norm(params, squared=True)

    value, grads = jax.value_and_grad(loss)(params)
    updates, state = optimizer.update(grads, state, params, value=value, value_fn=loss)
    return eqx.apply_updates(params, updates), state, value


methods = {"RMSProp": (jo.rmsprop(0.01), 300), "L-BFGS": (jo.lbfgs(), 100), "Newton-CG": (jo.newton_cg(), 25)}
for name, (optimizer, steps) in methods.items():
    params, state = start, optimizer.init(start)
    for _ in range(steps):
        params, state, value = step(optimizer, params, state, *train)
    accuracy = (logits(params, test[0]).argmax(1) == test[1]).mean()
    print(f"{name}: loss {value:.3f}, test accuracy {accuracy:.1%}")
    assert accuracy > 0.87
