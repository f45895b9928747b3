# %% [markdown]
# # Per-example gradients of code that writes through views
#
# This trains a small CNN on the handwritten digits that ship with scikit-learn (UCI's Optical
# Recognition of Handwritten Digits, by Alpaydin and Kaynak). Each example's gradient is clipped on
# its own, as in private SGD. The model uses views and in-place updates, and the step is compiled.

# %%
import time
from pathlib import Path

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits

import jtransforms as jt
import jtransforms.nn.functional as F

started = time.perf_counter()
jt.manual_seed(0)

digits = load_digits()
order = jt.randperm(len(digits.target))
images = jt.tensor(digits.images, dtype=jt.float32)[order].div_(16)
labels = jt.tensor(digits.target)[order]
(train_x, test_x), (train_y, test_y) = images.tensor_split([1408]), labels.tensor_split([1408])

# %% [markdown]
# The model sees one 8 by 8 image. It pads the image by writing it into a fresh buffer, and makes its
# second channel through a transposed view.


# %%
def weight(*shape):
    return jt.randn(shape).mul_((2 / jt.Size(shape[1:]).numel()) ** 0.5)


params = {
    "conv1": weight(12, 2, 3, 3),
    "conv2": weight(24, 12, 3, 3),
    "linear": weight(10, 24 * 3 * 3),
    "bias": jt.zeros(10),
}


def model(params, image):
    x = jt.zeros(2, 10, 10)
    x[0, 1:-1, 1:-1] = image
    x[1].t()[1:].copy_(x[0].t()[1:] - x[0].t()[:-1])  # differences between neighbouring columns
    h = F.conv2d(x, params["conv1"]).relu_()
    h = F.max_pool2d(F.conv2d(h, params["conv2"]).relu_(), 2)
    return F.linear(h.view(-1), params["linear"], params["bias"])


def loss(params, image, label):
    return F.cross_entropy(model(params, image), label)


per_example_gradients = jt.jit(jt.vmap(jt.grad(loss), in_dims=(None, 0, 0)))


def norms_of(gradients):
    return sum(g.flatten(1).square().sum(1) for g in gradients.values()).sqrt()


# %% [markdown]
# The step closes over the parameters and updates them in place. `jit` writes them back.


# %%
@jt.jit
def step(batch, rate):
    gradients = per_example_gradients(params, train_x[batch], train_y[batch])
    factor = 1 / norms_of(gradients).clamp(min=1.0)
    for name, g in gradients.items():
        params[name] -= rate * jt.einsum("i,i...->...", factor, g) / len(batch)


@jt.jit
def accuracy(x, y):
    return (jt.vmap(model, in_dims=(None, 0))(params, x).argmax(1) == y).float().mean()


EPOCHS = 20
for epoch in range(EPOCHS):
    rate = jt.tensor(1.0 - epoch / EPOCHS)
    for batch in jt.randperm(len(train_x)).split(32):
        step(batch, rate)
    held_out, seconds = accuracy(test_x, test_y).item(), time.perf_counter() - started
    print(f"epoch {epoch + 1:2}  held-out accuracy {held_out:.1%}  {seconds:.1f} s", flush=True)
assert held_out >= 0.93

# %% [markdown]
# The compiled batch of gradients equals an uncompiled loop over the examples.

# %%
gradients = per_example_gradients(params, test_x, test_y)
for i in range(16):
    alone = jt.grad(loss)(params, test_x[i], test_y[i])
    jt.testing.assert_close({k: g[i] for k, g in gradients.items()}, alone, rtol=1e-3, atol=1e-4)
print("16 per-example gradients match a loop")

# %% [markdown]
# The held-out digits with the largest gradients are those that the model finds hardest.

# %%
norms, hardest = norms_of(gradients).topk(8)
figure, axes = plt.subplots(1, 8, figsize=(12, 2.2), layout="constrained")
for axis, norm, i in zip(axes, norms.tolist(), hardest.tolist(), strict=True):
    axis.imshow(test_x[i], cmap="gray_r")
    guess = model(params, test_x[i]).argmax().item()
    axis.set(title=f"{test_y[i].item()}, read as {guess}\nnorm {norm:.0f}", xticks=[], yticks=[])
picture = Path("largest_gradients.png")
figure.savefig(picture)
print(f"saved {picture.resolve()}")
