import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from seqjax.config.loading import load_config
from seqjax.config.schema import MeshConfig
from seqjax.errors import UserError
from seqjax.ops import cross_entropy
from seqjax.ops.attention import causal_attention
from seqjax.ops.kernels import Kernels, choose_kernels
from seqjax.ops.products import product
from seqjax.parallel.mesh import build_mesh
from tests.support import assert_close, normal, with_gradients


def test_plain_attention_matches_jax_with_grouped_heads():
    inputs = normal((2, 9, 4, 8), (2, 9, 2, 8), (2, 9, 2, 8))
    ours = with_gradients(lambda *x: causal_attention(*x, Kernels()), inputs)
    theirs = with_gradients(lambda *x: jax.nn.dot_product_attention(*x, is_causal=True), inputs)
    assert_close(ours, theirs, 1e-5)


@pytest.mark.parametrize(("length", "key_heads", "devices"), [(256, 2, 1), (100, 2, 4)])
def test_splash_matches_plain_attention(use_devices, length, key_heads, devices):
    inputs = normal((2, length, 4, 64), *[(2, length, key_heads, 64)] * 2)
    plain = with_gradients(lambda *x: causal_attention(*x, Kernels()), inputs)
    use_devices(devices)
    with jax.set_mesh(build_mesh(MeshConfig(tensor=min(devices, 2)))):
        splash = with_gradients(
            lambda *x: causal_attention(*x, Kernels(attention="splash")), inputs
        )
    assert_close(splash, plain, 1e-4)


@pytest.mark.parametrize("chunk", [1, 10, 1000])
def test_the_chunked_loss_matches_optax_and_ignores_padding_rows(chunk):
    hidden, table = normal((3, 7, 8), (16, 8))
    table = table.at[11:].multiply(100)
    rng = np.random.default_rng(0)
    targets, weights = rng.integers(11, size=(3, 7)), rng.integers(2, size=(3, 7)).astype("float32")
    kernels = Kernels(loss_chunk=chunk)

    def chunked(hidden, table):
        return cross_entropy.summed_loss(hidden, table, targets, weights, 11, kernels)

    def whole(hidden, table):
        logits = hidden @ table[:11].T
        return (optax.softmax_cross_entropy_with_integer_labels(logits, targets) * weights).sum()

    inputs = (hidden, table)
    assert_close(with_gradients(chunked, inputs), with_gradients(whole, inputs), 1e-5)
    assert_close(chunked(*inputs), whole(*inputs), 1e-5)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_bfloat16_products_differ_by_rounding_alone(platform):
    inputs, kernels = normal((2, 5, 16), (2, 3, 16)), Kernels(platform, "bfloat16")
    narrow = with_gradients(lambda a, b: product("bqd,bkd->bqk", a, b, kernels), inputs)
    exact = with_gradients(lambda a, b: jnp.einsum("bqd,bkd->bqk", a, b), inputs)
    assert_close(narrow, exact, 2e-2)
    assert not np.array_equal(narrow[0], exact[0])


@pytest.mark.parametrize(
    ("platform", "capability", "settings", "expected"),
    [
        ("gpu", "9.0", {}, "bfloat16 products, cudnn attention"),
        ("tpu", "", {}, "bfloat16 products, splash attention"),
        ("gpu", "7.5", {}, "float32 products, plain attention (cudnn needs an NVIDIA GPU, Ampere"),
        ("gpu", "8.0", {"precision.compute": "float32"}, "plain attention (cudnn needs bfloat16)"),
        ("tpu", "", {"model.attention_dropout": 0.1}, "(splash has no attention dropout)"),
    ],
)
def test_the_choice_of_kernel_is_told(platform, capability, settings, expected):
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    assert expected in choose_kernels(load_config("gpt2-124m", settings), device).describe()


def test_a_kernel_that_was_asked_for_is_never_swapped():
    with pytest.raises(UserError, match="splash needs a TPU"):
        choose_kernels(load_config("demo", {"performance.attention": "splash"}), jax.devices()[0])
