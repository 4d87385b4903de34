"""The other side of `suite/gguf.rs`: llama.cpp's `gguf` package."""

import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt

Type = gguf.GGMLQuantizationType
SHAPE = (21, 512)
QUANTISED = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "TQ2_0"]
RANDOM = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]


def weights() -> npt.NDArray[np.float32]:
    values = np.random.default_rng(1).normal(0, 0.05, SHAPE).astype(np.float32)
    values[0] = 0
    # A tiny row next to ordinary rows must also quantise to the reference's bytes.
    values[2] *= 1e-4
    # This row has ties, both for the largest magnitude and in rounding.
    values[1] = np.arange(SHAPE[1]) % 32 / 2
    values[1, ::32], values[1, 1::32] = 127, -127
    return values


def any_blocks(kind: Any) -> npt.NDArray[np.uint8]:
    """Returns random blocks, for types that the `gguf` package cannot quantise. Clearing the
    top bit of each scale's exponent keeps it finite.
    """
    shape = gguf.quant_shape_to_byte_shape(SHAPE, kind)
    blocks = np.random.default_rng(2).integers(0, 256, shape, np.uint8)
    scales = blocks.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    scales[:, [1, 3, -3, -1]] &= 0xBF
    return blocks


def finish(file: gguf.GGUFWriter) -> None:
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def write(folder: Path) -> None:
    file = gguf.GGUFWriter(folder / "theirs.gguf", "command-r")
    file.add_custom_alignment(64)
    file.add_block_count(30)
    file.add_bool("flag", True)
    file.add_float64("tenth", 0.1)
    file.add_int8("small", -3)
    file.add_array("words", ["Ġa", ""])
    file.add_array("scores", [0.5, -1.0])
    file.add_array("nested", [[1, 2], [3]])
    file.add_tensor("F32", weights())
    file.add_tensor("ids", np.arange(6, dtype=np.int32).reshape(1, 2, 3))
    for kind in (getattr(Type, name) for name in QUANTISED + RANDOM):
        blocks = any_blocks(kind) if kind.name in RANDOM else gguf.quantize(weights(), kind)
        file.add_tensor(kind.name, blocks, raw_dtype=kind)
        file.add_tensor(f"{kind.name} values", gguf.dequantize(blocks, kind))
    finish(file)


def split(folder: Path) -> None:
    """Three models of three parts each. The first part of `bare` has no tensors."""
    for name, count in (("model", 5), ("bare", 4), ("other", 6)):
        file = gguf.GGUFWriter(
            folder / f"{name}.gguf", "llama", split_max_tensors=2, small_first_shard=name == "bare"
        )
        for index in range(count):
            file.add_tensor(f"t{index}", np.full(3, index, np.float32))
        finish(file)


def read(folder: Path) -> None:
    file = gguf.GGUFReader(folder / "ours.gguf")
    for key in ("name", "layers", "words", "scores"):
        print(key, file.fields[key].types[-1].name, file.fields[key].contents())
    tensors = {tensor.name: tensor for tensor in file.tensors}
    for name, tensor in tensors.items():
        if f"{name} values" in tensors:
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            assert np.array_equal(values, tensors[f"{name} values"].data), name
            print(tensor.tensor_type.name, values.shape)


if __name__ == "__main__":
    {"write": write, "split": split, "read": read}[sys.argv[1]](Path(sys.argv[2]))
