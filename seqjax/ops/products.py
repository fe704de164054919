"""Matrix products in the compute precision, forward and backward."""

import functools

import jax
import jax.numpy as jnp

from seqjax.ops.kernels import Kernels


def contract(formula: str, a: jax.Array, b: jax.Array, kernels: Kernels) -> jax.Array:
    """An einsum of operands in the compute precision, with a float32 result."""
    # Accelerators would round float32 operands unless told not to.
    exact = jax.lax.Precision.HIGHEST if kernels.precision == "float32" else None
    a, b = a.astype(kernels.dtype), b.astype(kernels.dtype)
    return jnp.einsum(formula, a, b, precision=exact, preferred_element_type=jnp.float32)


def product(formula: str, a: jax.Array, b: jax.Array, kernels: Kernels) -> jax.Array:
    """`contract`, for use under autodiff. Every index must occur in two of the three arrays."""
    if kernels.precision == "float32":
        return contract(formula, a, b, kernels)
    if kernels.platform != "cpu":  # Accelerators sum in float32 anyway, and save memory traffic.
        return jnp.einsum(formula, a.astype(kernels.dtype), b.astype(kernels.dtype))
    return _narrow_both_ways(formula, kernels, a.astype(jnp.float32), b.astype(jnp.float32))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _narrow_both_ways(formula: str, kernels: Kernels, a: jax.Array, b: jax.Array) -> jax.Array:
    """A CPU is fastest with bfloat16 in and float32 out. Autodiff would give that up backward."""
    return contract(formula, a, b, kernels)


def _forward(
    formula: str, kernels: Kernels, a: jax.Array, b: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    a, b = a.astype(kernels.dtype), b.astype(kernels.dtype)
    return contract(formula, a, b, kernels), (a, b)


def _backward(
    formula: str, kernels: Kernels, saved: tuple[jax.Array, jax.Array], grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    left, right, out = formula.replace("->", ",").split(",")
    a, b = saved
    return (
        contract(f"{out},{right}->{left}", grad, b, kernels),
        contract(f"{left},{out}->{right}", a, grad, kernels),
    )


_narrow_both_ways.defvjp(_forward, _backward)
