"""Types that the cases share, and helpers that start each peer with the right thread count."""

from collections.abc import Callable
from typing import Any

import numpy.typing as npt
import torch

Array = npt.NDArray[Any]
Peers = dict[str, Callable[[], Any]]


def tensors(*arrays: Array) -> list[torch.Tensor]:
    """Copies arrays into PyTorch's own aligned memory, keeping their strides."""
    return [torch.from_numpy(array).clone() for array in arrays]


def onnx_session(model: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options)


def openvino_call(model: str, x: Array) -> Callable[[], Any]:
    """Runs a model in OpenVINO's default precision, which is bf16 if the processor supports it."""
    import openvino

    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    request.infer([x])
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


def jax_steps(
    loss_of: Callable[..., Any],
    initial: list[Array],
    batch: list[Array],
    decay: float = 0.0,
    most: float | None = None,
) -> Callable[[], Any]:
    """Compiles a whole Adam training step into one call, which updates its state in place.

    `decay` is the weight decay, and `most` is the norm to clip the gradients to. XLA uses one
    thread for each core that the process may run on.
    """
    import jax
    import jax.numpy as jnp

    def advance(state: Any, *batch: Any) -> Any:
        weights, means, squares, count = state
        loss, gradients = jax.value_and_grad(loss_of)(weights, *batch)
        if most is not None:
            norm = jnp.sqrt(sum((gradient * gradient).sum() for gradient in gradients))
            gradients = [it * jnp.minimum(most / (norm + 1e-6), 1) for it in gradients]
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradients)
        root = jnp.sqrt(1 - 0.999 ** (count + 1))
        rate, kept = 1e-3 * root / (1 - 0.9 ** (count + 1)), 1 - 1e-3 * decay
        weights = jax.tree.map(
            lambda w, m, v: w * kept - rate * m / (jnp.sqrt(v) + 1e-8 * root),
            weights,
            means,
            squares,
        )
        return (weights, means, squares, count + 1), loss

    inputs = [jnp.array(array) for array in batch]
    zeros = [[jnp.zeros_like(array) for array in initial] for _ in range(2)]
    state = ([jnp.array(array) for array in initial], *zeros, jnp.float32(0))
    compiled = jax.jit(advance, donate_argnums=0).lower(state, *inputs).compile()

    def step() -> Any:
        nonlocal state
        state, loss = compiled(state, *inputs)
        return loss.block_until_ready()

    return step
