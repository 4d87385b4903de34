"""NumPy's and safetensors' side of `tests/suite/python.rs`. Usage: interop.py write|read FOLDER

An array's name is `dtype_shape_form`, and its elements follow from their position.
"""

import io
import itertools
import json
import sys
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import numpy.typing as npt
import safetensors.numpy

Array = npt.NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "bool": np.dtype(bool),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
SHAPES = ["", "0", "5", "3x4", "2x0x3", "2x3x1x4"]
METADATA = {"format": "pt", "note": "größer"}


def expected(name: str) -> Array:
    dtype, extents, _ = name.split("_", 2)
    shape = [int(extent) for extent in extents.split("x") if extent]
    values = (np.arange(np.prod(shape, dtype=int)) * 7 + 3) % 100
    values = {"bool": values % 3 == 0, "u": values, "i": values - 50}.get(
        dtype.rstrip("0123456789"), (values - 50) / 4
    )
    return np.asarray(values).astype(DTYPES[dtype]).reshape(shape)


def arrays(form: str) -> dict[str, Array]:
    names = (f"{dtype}_{shape}_{form}" for dtype in DTYPES for shape in SHAPES)
    return {name: expected(name) for name in names}


def rearranged(array: Array, byte_order: str, axis_order: Any) -> Array:
    has_order = array.dtype != DTYPES["bf16"]
    dtype = array.dtype.newbyteorder(">" if byte_order == "big" and has_order else "<")
    return array.astype(dtype, order=axis_order)


class Pipe(io.BytesIO):
    """An unseekable stream, so a zip archive written to it has each member's sizes after its
    data.
    """

    def seek(self, *_: int) -> int:
        raise OSError


def write_numpy(folder: Path) -> None:
    mixed: dict[str, Any] = {}
    for byte_order, axis_order in itertools.product(["little", "big"], "CF"):
        for name, array in arrays(f"{byte_order}-{axis_order}").items():
            mixed[name] = rearranged(array, byte_order, axis_order)
    for (name, array), version in itertools.product(mixed.items(), [1, 2, 3]):
        with (folder / f"{name}-{version}.npy").open("wb") as file:
            np.lib.format.write_array(file, array, (version, 0))
    for shape in "3x700001", "700001x3", "70x90x110":
        np.save(folder / f"f32_{shape}_slabs", np.asfortranarray(expected(f"f32_{shape}_")))

    np.savez(folder / "stored", **mixed)
    np.savez_compressed(folder / "compressed", **mixed)
    with mock.patch.multiple(zipfile, ZIP64_LIMIT=0, ZIP_FILECOUNT_LIMIT=0):
        np.savez(folder / "zip64", **mixed)
    np.savez_compressed(pipe := Pipe(), **mixed)
    (folder / "piped.npz").write_bytes(pipe.getvalue())


def write_safetensors(folder: Path) -> None:
    tensors = arrays("tensor")
    safetensors.numpy.save_file(tensors, folder / "plain.safetensors")
    whole = safetensors.numpy.save(tensors, METADATA)
    (folder / "metadata.safetensors").write_bytes(whole)
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.dumps(json.loads(whole[8:end])).encode()
    header += b" " * ((1 - len(header)) % 8)
    unaligned = len(header).to_bytes(8, "little") + header + whole[end:]
    (folder / "unaligned.safetensors").write_bytes(unaligned)


def write_refused(folder: Path) -> None:
    folder.mkdir()
    np.save(folder / "pickled", np.array([{}, None]))
    np.save(folder / "structured", np.zeros(2, [("größe", "f4"), ("点", "i2", (3,))]))
    np.save(folder / "complex", np.zeros(2, complex))
    np.save(folder / "strings", np.array(["a", "bc"]))
    np.save(folder / "dates", np.array(["2020-01-01"], "datetime64[D]"))
    np.savez(folder / "pickled", good=np.zeros(2), bad=np.array([{}]))
    safetensors.numpy.save_file({"z": np.zeros(2, np.complex64)}, folder / "C64.safetensors")


def write_mixed(folder: Path) -> None:
    """Files of which only some members can be loaded as they are."""
    folder.mkdir()
    np.savez_compressed(folder / "mixed", words=np.array([["a", "bc"]]), good=expected("f32_5_"))
    with zipfile.ZipFile(folder / "mixed.npz", "a") as archive:
        archive.writestr("README.txt", "The words are names.")
        archive.writestr("short", "1")

    kinds = {
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
        "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    }
    every_byte = np.arange(256, dtype=np.uint8)
    header = json.dumps(
        {
            tag: {"dtype": tag, "shape": [256], "data_offsets": [256 * index, 256 * index + 256]}
            for index, tag in enumerate(kinds)
        }
    ).encode()
    data = every_byte.tobytes() * len(kinds)
    (folder / "fp8.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    widened: dict[str, Any] = {
        tag: every_byte.view(kind).astype(np.float32) for tag, kind in kinds.items()
    }
    np.savez(folder / "fp8", **widened)


def read(folder: Path) -> None:
    found = [(path.stem, np.load(path)) for path in folder.glob("*.npy")]
    for path in folder.glob("*.npz"):
        found += np.load(path).items()
    for path in folder.glob("*.safetensors"):
        found += safetensors.numpy.load_file(path).items()
        with safetensors.safe_open(path, "numpy") as file:
            assert file.metadata() == METADATA
    for name, loaded in found:
        array = loaded.view(DTYPES["bf16"]) if loaded.dtype == "V2" else loaded
        np.testing.assert_array_equal(array, expected(name), name, strict=True)
    print(len(found))


def main(task: str, path: str) -> None:
    if task == "read":
        read(Path(path))
    else:
        write_numpy(Path(path))
        write_safetensors(Path(path))
        write_refused(Path(path) / "refused")
        write_mixed(Path(path) / "mixed")


if __name__ == "__main__":
    main(*sys.argv[1:])
