"""Lets a class written in Python serve `memoryview`, as Python itself does from 3.12 on."""

import ctypes
import sys
from typing import Any

_GET_BUFFER, _RELEASE_BUFFER = 1, 2  # the numbers of two slots of a type
_BASE_TYPE = 1 << 10
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)


class _Slot(ctypes.Structure):
    _fields_ = ("number", ctypes.c_int), ("function", ctypes.c_void_p)


class _TypeSpec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p), ("size", ctypes.c_int), ("item_size", ctypes.c_int),
        ("flags", ctypes.c_uint), ("slots", ctypes.POINTER(_Slot)),
    )  # fmt: skip


_fill_view = _SIGNATURE(("PyObject_GetBuffer", ctypes.pythonapi))


def _get_buffer(exporter: Any, view: int, flags: int) -> int:
    try:
        return _fill_view(exporter.__buffer__(flags), view, flags)
    except BaseException as error:  # No exception can leave a callback of ctypes.
        exporter.buffer_error = error.with_traceback(None)
        return -1


# Without the second slot, NumPy takes the memory to live as long as the exporter.
_callbacks = {
    _GET_BUFFER: _SIGNATURE(_get_buffer),
    _RELEASE_BUFFER: ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(lambda *_: None),
}
_slots = (_Slot * 3)(*[_Slot(n, ctypes.cast(f, ctypes.c_void_p)) for n, f in _callbacks.items()])
_spec = _TypeSpec(b"fullres.Exporter", 0, 0, _BASE_TYPE, _slots)
_new_type = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_TypeSpec))(
    ("PyType_FromSpec", ctypes.pythonapi)
)
# A subclass defines `__buffer__`. What that raises may be left in its attribute `buffer_error`.
Exporter: Any = object if sys.version_info >= (3, 12) else _new_type(_spec)
