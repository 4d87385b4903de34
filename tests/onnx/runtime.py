"""Compares the `onnx` example with ONNX Runtime, on the operators and options that the standard's cases leave out.

usage: runtime.py EXAMPLE
"""

import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from example import Example
from onnx import helper

random = np.random.default_rng(0)


class Case(NamedTuple):
    """An input of `None` is left out."""

    operator: str
    inputs: list[Any]
    attributes: dict[str, Any] = {}  # noqa: RUF012
    outputs: int = 1
    opset: int = 21
    tolerance: float = 1e-4


def normal(*shape: int) -> Any:
    return random.standard_normal(shape, np.float32)


def codes(dtype: Any, *shape: int) -> Any:
    """Signed values get only 7 bits, since ONNX Runtime's sums of two products saturate on AVX2."""
    low, high = (0, 256) if dtype == np.uint8 else (-64, 64)
    return np.asarray(random.integers(low, high, shape, dtype))


def step(*shape: int) -> Any:
    return np.asarray(random.uniform(0.01, 0.03, shape), np.float32)


def i32(values: Any) -> Any:
    return np.array(values, np.int32)


def group_query() -> Iterator[Case]:
    angles = normal(32, 8)
    extras: list[dict[str, Any]] = [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3},
        {"softcap": 2.0},
    ]
    # The new positions, the room in the cache, and the last position of each sequence.
    for new, room, lasts in [(5, 0, [4, 4]), (1, 6, [6, 6]), (1, 12, [3, 8]), (3, 4, [6])]:
        for extra in extras:
            batch, heads = len(lasts), {"num_heads": 4, "kv_num_heads": 2}
            fresh = (
                [normal(batch, new, 128), None, None]
                if extra
                else [normal(batch, new, width) for width in (64, 32, 32)]
            )
            is_used = (np.arange(room)[:, None] <= i32(lasts).reshape(-1, 1, 1, 1) - new).astype(
                np.float32
            )
            past = [normal(batch, 2, room, 16) * is_used for _ in "kv"]
            tables = [np.cos(angles), np.sin(angles)] if "do_rotary" in extra else []
            inputs = [*fresh, *past, i32(lasts), i32(max(lasts) + 1), *tables]
            yield Case("ms.GroupQueryAttention", inputs, heads | extra, 3)


def attention() -> Iterator[Case]:
    q, k, v, heads = normal(2, 3, 16), normal(2, 5, 16), normal(2, 5, 16), {"num_heads": 2}
    flags = i32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
    yield Case("ms.MultiHeadAttention", [q, k, v, normal(48), flags, normal(1, 2, 3, 5)], heads)
    yield Case("ms.MultiHeadAttention", [q, k, v, None, i32([2, 5])], heads | {"scale": 0.3})
    yield Case("ms.MultiHeadAttention", [q, normal(2, 2, 5, 8), normal(2, 2, 5, 8)], heads)
    past = [normal(2, 2, 4, 8) for _ in "kv"]
    yield Case(
        "ms.MultiHeadAttention",
        [k, k, v, None, None, None, *past],
        heads | {"unidirectional": 1},
        3,
    )
    yield Case("ms.Attention", [k, normal(16, 48) / 4, normal(48), flags], heads)
    yield Case(
        "ms.Attention",
        [k, normal(16, 48) / 4, normal(48), None, np.stack(past)],
        heads | {"unidirectional": 1},
        2,
    )
    for ids, interleaved in itertools.product(
        [np.array([2]), random.integers(0, 9, (2, 3))], [0, 1]
    ):
        yield Case(
            "ms.RotaryEmbedding", [q, ids, normal(9, 4), normal(9, 4)], {"interleaved": interleaved}
        )


def layers() -> Iterator[Case]:
    x, vectors = normal(2, 3, 8), [normal(8) for _ in range(3)]
    yield Case("ms.SkipLayerNormalization", [x, normal(2, 3, 8), *vectors])
    yield Case(
        "ms.SkipSimplifiedLayerNormalization", [x, normal(2, 3, 8), vectors[0]], {"epsilon": 1e-3}
    )
    yield Case("SimplifiedLayerNormalization", [x, vectors[0]], {"epsilon": 1e-5, "axis": -1})
    ids = i32([[1, 0, 1], [1, 1, 0]])
    yield Case(
        "ms.EmbedLayerNormalization",
        [
            ids,
            ids,
            normal(5, 8),
            normal(4, 8),
            normal(2, 8),
            *vectors[:2],
            i32([[1, 1, 0], [1, 1, 1]]),
        ],
        {},
        2,
    )
    for name in ["BiasGelu", "FastGelu"]:
        yield Case(f"ms.{name}", [x, vectors[0]])
    yield Case("ms.QuickGelu", [x])
    for flags in itertools.product([0, 1], repeat=4):
        attributes = dict(
            zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True)
        )
        yield Case(
            "ms.FusedMatMul", [normal(3, 3, 3, 3), normal(3, 3, 3, 3)], attributes | {"alpha": 0.5}
        )
    yield Case("Softmax", [x], {}, opset=11)


def quantized() -> Iterator[Case]:
    u8, i8 = np.uint8, np.int8
    for dtype, columns in itertools.product([u8, i8], [(), (7,)]):
        a, b, zero = codes(u8, 2, 3, 40), codes(dtype, 40, 7), codes(dtype, *columns)
        yield Case("MatMulInteger", [a, b, codes(u8), zero])
        yield Case(
            "ms.MatMulIntegerToFloat", [a, b, step(), step(*columns), codes(u8), zero, normal(7)]
        )
        yield Case("ms.DynamicQuantizeMatMul", [normal(3, 40), b, step(*columns), zero])
        yield Case(
            "ms.QGemm",
            [a[0], step(), codes(u8), b.T, step(*columns), zero, i32(range(7))],
            {"transB": 1},
        )
    for groups, image in itertools.product([1, 2, 4], [(9,), (7, 6)]):
        axes, x = len(image), codes(u8, 2, 4, *image)
        window = {
            "group": groups,
            "pads": [1] * axes + [2] * axes,
            "strides": [2] * axes,
            "dilations": [2] * axes,
        }
        w = codes(u8, 4, 4 // groups, *[3] * axes)
        yield Case("ConvInteger", [x, w, codes(u8), codes(u8)], window)
        yield Case(
            "QLinearConv",
            [
                x,
                step(),
                codes(u8),
                w,
                step(4),
                codes(u8),
                np.asarray(step() * 20),
                codes(u8),
                i32(range(4)),
            ],
            window,
        )
    a, b = ([codes(u8, 2, 3, 4, 4), step(), codes(u8)] for _ in "ab")
    for name, inputs in [
        ("Add", a + b),
        ("Mul", a + b),
        ("Sigmoid", a),
        ("LeakyRelu", a),
        ("GlobalAveragePool", a),
    ]:
        yield Case(f"ms.QLinear{name}", [*inputs, step(), codes(u8)])
    for bits, terms, has_zeros, level in [
        (4, 128, False, 0),
        (4, 80, True, 0),
        (8, 64, True, 0),
        (2, 128, False, 0),
        (4, 128, False, 4),
    ]:
        blocks = -(-terms // 32)
        zeros = [codes(u8, 20, -(-blocks * bits // 8))] * has_zeros
        sizes = {"K": terms, "N": 20, "bits": bits, "block_size": 32, "accuracy_level": level}
        inputs = [normal(2, 3, terms), codes(u8, 20, blocks, 4 * bits), step(20, blocks), *zeros]
        yield Case("ms.MatMulNBits", inputs, sizes, tolerance=1e-2 if level else 1e-4)


def recurrent() -> Iterator[Case]:
    both, x, lens = (
        {"hidden_size": 4, "direction": "bidirectional"},
        normal(5, 3, 6),
        i32([5, 2, 4]),
    )

    def inputs(gates: int) -> list[Any]:
        return [
            x,
            normal(2, 4 * gates, 6),
            normal(2, 4 * gates, 4),
            normal(2, 8 * gates),
            lens,
            normal(2, 3, 4),
        ]

    yield Case("RNN", inputs(1), both | {"activations": ["Relu", "Tanh"], "clip": 2.0}, 2)
    for late in [0, 1]:
        yield Case("GRU", inputs(3), both | {"linear_before_reset": late}, 2)
    yield Case("LSTM", [*inputs(4), normal(2, 3, 4), normal(2, 12)], both, 3)
    yield Case("LSTM", inputs(4), both | {"input_forget": 1}, 3)
    weights, steps = (
        [codes(np.int8, 2, 6, 16), codes(np.int8, 2, 4, 16)],
        [step(2, 16) / 2, np.zeros((2, 16), np.int8)],
    )
    yield Case(
        "ms.DynamicQuantizeLSTM",
        [x, *weights, normal(2, 32), *[None] * 4, *steps, *steps],
        both,
        3,
        tolerance=3e-2,
    )


def images() -> Iterator[Case]:
    x = normal(2, 3, 7, 10)
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    for mode, how in itertools.product(["nearest", "linear", "cubic"], coordinates):
        attributes = {"mode": mode, "coordinate_transformation_mode": how, "nearest_mode": "floor"}
        yield Case("Resize", [x, None, np.array([1, 1, 2, 3], np.float32)], attributes)
        yield Case("Resize", [x, None, None, np.array([2, 3, 11, 4])], attributes)
    yield Case("Resize", [x, np.array([1, 1, 0.6, 1.7], np.float32)], {"mode": "linear"}, opset=10)
    yield Case(
        "AveragePool",
        [x],
        {
            "kernel_shape": [3, 3],
            "strides": [2, 2],
            "pads": [1] * 4,
            "ceil_mode": 1,
            "count_include_pad": 1,
        },
    )
    paddings: list[dict[str, Any]] = [
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"pads": [0, 2, 1, 0], "output_padding": [1, 0]},
    ]
    for padding in paddings:
        yield Case(
            "ConvTranspose", [x, normal(3, 2, 3, 4), normal(2)], {"strides": [2, 3], **padding}
        )
    regions = np.array([[0, 0, 9, 6], [1.5, 2, 3, 2.4], [-3, -2, 5, 12], [2, 1, 8, 5]], np.float32)
    for mode, ratio in itertools.product(["avg", "max"], [0, 2]):
        sizes = {"mode": mode, "sampling_ratio": ratio, "output_height": 2, "output_width": 3}
        yield Case("RoiAlign", [x, regions, np.array([1, 0, 0, 1])], sizes)


def check(example: Example, case: Case, is_stored: bool) -> None:
    """With `is_stored`, all inputs but the first are initializers."""
    names = ["" if it is None else f"in{index}" for index, it in enumerate(case.inputs)]
    arrays = {name: it for name, it in zip(names, case.inputs, strict=True) if name}
    given = {"in0": arrays["in0"]} if is_stored else arrays
    outputs = [f"out{index}" for index in range(case.outputs)]
    domain = "com.microsoft" if case.operator.startswith("ms.") else ""
    graph = helper.make_graph(
        [
            helper.make_node(
                case.operator.removeprefix("ms."), names, outputs, domain=domain, **case.attributes
            )
        ],
        "case",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(it.dtype), it.shape)
            for name, it in given.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [
            onnx.numpy_helper.from_array(it, name)
            for name, it in arrays.items()
            if name not in given
        ],
    )
    opsets = [helper.make_opsetid("", case.opset), helper.make_opsetid("com.microsoft", 1)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
        expected, ours = (
            onnxruntime.InferenceSession(path).run(outputs, given),
            example.run(path, given),
        )
    for name, theirs in zip(outputs, expected, strict=True):
        # A value halfway between two codes may round to either.
        limit = {"f": case.tolerance * np.abs(theirs).max(), "u": 1}.get(theirs.dtype.kind, 0)
        np.testing.assert_allclose(ours[name], theirs, 0, limit, err_msg=name, strict=True)


def main(command: str) -> None:
    onnxruntime.set_default_logger_severity(3)
    example, wrong = Example(command, "--threads", "1"), 0
    cases = [
        case
        for family in [group_query, attention, layers, quantized, recurrent, images]
        for case in family()
    ]
    for case, is_stored in itertools.product(cases, [True, False]):
        try:
            check(example, case, is_stored)
        except (AssertionError, RuntimeError) as error:
            print(case.operator, case.attributes, " ".join(str(error).split())[:400])
            wrong += 1
    print(f"{2 * len(cases)} cases beside ONNX Runtime {onnxruntime.__version__}: {wrong} differ")
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
