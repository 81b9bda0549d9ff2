"""A flax `TrainState` on scikit-learn's digits. It passes no extras, so line searches get the loss up front."""

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import jaxopt2 as jo

images, labels = load_digits(return_X_y=True)
train, test = (images[:1400] / 16, labels[:1400]), (images[1400:] / 16, labels[1400:])
model = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(10)])


def loss(params):
    errors = optax.softmax_cross_entropy_with_integer_labels(model.apply(params, train[0]), train[1])
    return errors.mean() + 1e-4 * optax.tree.norm(params, squared=True)


@jax.jit
def step(state):
    return state.apply_gradients(grads=jax.grad(loss)(state.params))


methods = {
    "Adam": (jo.adam(0.02), 200),
    "L-BFGS": (jo.lbfgs(value_fn=loss), 100),
    "Newton-CG": (jo.newton_cg(value_fn=loss), 25),
}
for name, (optimizer, steps) in methods.items():
    state = TrainState.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), train[0]), tx=optimizer
    )
    for _ in range(steps):
        state = step(state)
    accuracy = (model.apply(state.params, test[0]).argmax(1) == test[1]).mean()
    print(f"{name}: loss {loss(state.params):.3f}, test accuracy {accuracy:.1%}")
    assert accuracy > 0.87
