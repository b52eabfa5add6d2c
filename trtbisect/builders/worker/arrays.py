"""Tensors and .npz files, without NumPy."""

from __future__ import annotations

import ast
import math
import struct
import zipfile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# NumPy's name and struct's for each of TensorRT's types. Files hold bf16 as fp32.
ELEMENTS = {
    "FLOAT": ("<f4", "f"),
    "HALF": ("<f2", "e"),
    "DOUBLE": ("<f8", "d"),
    "BOOL": ("|b1", "?"),
    "INT8": ("|i1", "b"),
    "UINT8": ("|u1", "B"),
    "INT16": ("<i2", "h"),
    "UINT16": ("<u2", "H"),
    "INT32": ("<i4", "i"),
    "UINT32": ("<u4", "I"),
    "INT64": ("<i8", "q"),
    "UINT64": ("<u8", "Q"),
}
OVERFLOWS_AT = {"HALF": 65520.0, "FLOAT": 2.0**128 - 2.0**103}
NPY_MAGIC = b"\x93NUMPY\x01\x00"


def element_bytes(dtype: str) -> int:
    """The types that are not listed take a byte or less."""
    return struct.calcsize("<" + ELEMENTS[dtype][1]) if dtype in ELEMENTS else 2 if dtype == "BF16" else 1


class Tensor:
    def __init__(self, dtype: str, shape: tuple[int, ...], data: bytes) -> None:
        self.dtype, self.shape, self.data = dtype, shape, data

    def values(self) -> Iterator[float]:
        """One at a time: held as Python numbers, they would take eight times the tensor's memory."""
        return (value for (value,) in struct.iter_unpack("<" + ELEMENTS[self.dtype][1], self.data))

    def converted(self, dtype: str) -> Tensor:
        """An engine's types can differ from the model's: 8.x has no int64, and I/O formats choose others."""
        if dtype == self.dtype:
            return self
        if self.dtype == "BF16":
            wide = bytearray(2 * len(self.data))
            wide[2::4], wide[3::4] = self.data[::2], self.data[1::2]
            return Tensor("FLOAT", self.shape, bytes(wide)).converted(dtype)
        if dtype == "BF16":
            return Tensor(dtype, self.shape, memoryview(self.converted("FLOAT").data).cast("H")[1::2].tobytes())
        code, values = ELEMENTS[dtype][1], list(self.values())
        if dtype in OVERFLOWS_AT:
            values = [math.copysign(math.inf, v) if abs(v) >= OVERFLOWS_AT[dtype] else v for v in values]
        elif "INT" in dtype:
            # Clamped, as the parser does with int64 weights.
            count = 256 ** element_bytes(dtype)
            lowest = 0 if dtype.startswith("U") else -count // 2
            values = [0 if math.isnan(v) else int(min(max(v, lowest), lowest + count - 1)) for v in values]
        return Tensor(dtype, self.shape, struct.pack(f"<{len(values)}{code}", *values))


def read_tensors(path: str) -> dict[str, Tensor]:
    dtypes = {descr: dtype for dtype, (descr, _) in ELEMENTS.items()}
    tensors = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                (length,) = struct.unpack("<8xH", file.read(10))
                header = ast.literal_eval(file.read(length).decode())
                if header["fortran_order"] or header["descr"] not in dtypes:
                    raise ValueError(f"{member} in {path} is not a C-ordered array of numbers")
                tensors[member[: -len(".npy")]] = Tensor(dtypes[header["descr"]], header["shape"], file.read())
    return tensors


def write_tensors(path: str, tensors: dict[str, Tensor], comment: str = "") -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = comment.encode()
        for name, tensor in tensors.items():
            header = f"{ {'descr': ELEMENTS[tensor.dtype][0], 'fortran_order': False, 'shape': tensor.shape} }\n"
            with archive.open(name + ".npy", "w", force_zip64=True) as file:
                file.write(NPY_MAGIC + struct.pack("<H", len(header)) + header.encode())
                file.write(tensor.data)
