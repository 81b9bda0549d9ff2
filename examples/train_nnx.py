"""flax's `nnx.Optimizer` on scikit-learn's digits. It forwards `value` and `value_fn` to the optimiser."""

import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxopt2 as jo

images, labels = load_digits(return_X_y=True)
train, test = (images[:1400] / 16, labels[:1400]), (images[1400:] / 16, labels[1400:])


@nnx.jit
def step(model, optimizer, images, labels):
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params):
        errors = optax.softmax_cross_entropy_with_integer_labels(
            nnx.merge(graph, params, rest)(images), labels
        )
        return errors.mean() + 1e-4 * optax.tree.norm(params, squared=True)

    value, grads = nnx.value_and_grad(loss)(params)
    optimizer.update(model, grads, value=value, value_fn=loss)
    return value


methods = {
    "Nesterov": (jo.nesterov(0.2, 0.9), 200),
    "L-BFGS": (jo.lbfgs(), 100),
    "Newton-CG": (jo.newton_cg(), 25),
}
for name, (method, steps) in methods.items():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(64, 16, rngs=rngs), nnx.tanh, nnx.Linear(16, 10, rngs=rngs))
    optimizer = nnx.Optimizer(model, method, wrt=nnx.Param)
    for _ in range(steps):
        value = step(model, optimizer, *train)
    accuracy = (model(test[0]).argmax(1) == test[1]).mean()
    print(f"{name}: loss {value:.3f}, test accuracy {accuracy:.1%}")
    assert accuracy > 0.87
