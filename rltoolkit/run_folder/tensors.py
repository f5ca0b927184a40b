"""Named arrays as the bytes of a safetensors file, whatever their dtypes."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np
import safetensors.numpy

# The format's name for each dtype that every version of the library writes.
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
# Those that only later versions write, which format 1 may hold.
_LATER_DTYPES = {
    "C64": "complex64",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_AS_BYTES = "#dtype="  # an array of any other dtype is stored as its bytes, under NAME#dtype=DTYPE


def encode(arrays: Mapping[str, np.ndarray]) -> bytes:
    stored = {}
    for name, value in arrays.items():
        array = np.asarray(value, order="C")
        if array.dtype.name in _DTYPES.values():
            stored[name] = array
        else:
            stored[name + _AS_BYTES + array.dtype.name] = array[..., None].view(np.uint8)
    return safetensors.numpy.save(stored)


def decode(data: bytes) -> dict[str, np.ndarray]:
    arrays = {}
    for key, tensor in safetensors.deserialize(data):
        stored_as = _dtype((_DTYPES | _LATER_DTYPES)[tensor["dtype"]])
        array = np.frombuffer(tensor["data"], stored_as).reshape(tensor["shape"])
        name, _, dtype = key.partition(_AS_BYTES)
        arrays[name] = array.view(_dtype(dtype))[..., 0] if dtype else array
    return arrays


def _dtype(name: str) -> np.dtype:
    """JAX's small types come from ml_dtypes. To NumPy, "bfloat16" may mean an old TensorFlow's type of that name."""
    return np.dtype(getattr(ml_dtypes, name, name))
