"""with_python.py LIBRARY torch|jax: trade tensors with with_python.rs, and check them."""

import ctypes
import gc
import os
import sys
import time
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_void_p, py_object
from dataclasses import dataclass
from typing import Any

DEVICE, PINNED, MANAGED = range(3)
HOST, GPU = (1, 0), (2, 0)
NAMES = {True: b"dltensor_versioned", False: b"dltensor"}
USED_NAMES = {versioned: b"used_" + name for versioned, name in NAMES.items()}
VALUES = [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]


class Place(ctypes.Structure):
    _fields_ = (("device_type", c_int32), ("ordinal", c_int32))


def declare(function: Any, result: Any, *arguments: Any) -> Any:
    function.restype, function.argtypes = result, arguments
    return function


library, api = ctypes.CDLL(os.path.abspath(sys.argv[1])), ctypes.pythonapi
lend = declare(library.lend, c_void_p, c_size_t, Place, c_bool)
sum_of = declare(library.sum, ctypes.c_float, c_void_p, c_bool)
buffers = declare(library.buffers, c_size_t)
new_capsule = declare(api.PyCapsule_New, py_object, c_void_p, c_char_p, c_void_p)
name_of = declare(api.PyCapsule_GetName, c_char_p, py_object)
pointer_in = declare(api.PyCapsule_GetPointer, c_void_p, py_object, c_char_p)
rename = declare(api.PyCapsule_SetName, ctypes.c_int, py_object, c_char_p)


@dataclass
class Ours:
    """One of the library's tensors, in the protocol that `from_dlpack` speaks."""

    kind: int
    place: tuple[int, int]

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.place

    def __dlpack__(self, max_version: object = None, **_: object) -> object:
        versioned = max_version is not None
        pointer = lend(self.kind, Place(*self.place), versioned)
        return new_capsule(pointer, NAMES[versioned], None)


def total(capsule: object) -> float:
    versioned = name_of(capsule) == NAMES[True]
    pointer = pointer_in(capsule, NAMES[versioned])
    rename(capsule, USED_NAMES[versioned])
    return float(sum_of(pointer, versioned))


def with_torch() -> None:
    import torch

    places = {DEVICE: [GPU], PINNED: [HOST, GPU], MANAGED: [HOST, GPU]}
    for ours in [Ours(kind, place) for kind in places for place in places[kind]]:
        for source in ours, ours.__dlpack__():
            tensor = torch.from_dlpack(source)
            assert tensor.tolist() == VALUES and buffers() > 0, ours
            assert tensor.is_cuda == (ours.place == GPU), ours
            tensor *= 2
            torch.cuda.synchronize()
            assert total(tensor.__dlpack__(max_version=(1, 0))) == 42, ours
    theirs = torch.arange(5.0)
    for tensor in theirs, theirs.cuda(), theirs.pin_memory():
        torch.cuda.synchronize()
        assert total(tensor[2:].__dlpack__(max_version=(1, 0))) == 9, tensor
        assert total(tensor.__dlpack__()) == 10, tensor


def with_jax() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax.numpy as jnp

    for kind in DEVICE, MANAGED:
        array = jnp.from_dlpack(Ours(kind, GPU))
        assert array.tolist() == VALUES and buffers() > 0, kind
        assert array.device.platform == "gpu"
        assert total((array * 2).block_until_ready().__dlpack__()) == 42, kind


{"torch": with_torch, "jax": with_jax}[sys.argv[2]]()
for _ in range(100):  # Deleters run on other threads.
    gc.collect()
    if buffers() == 0:
        break
    time.sleep(0.02)
assert buffers() == 0, "a tensor was never given back"
