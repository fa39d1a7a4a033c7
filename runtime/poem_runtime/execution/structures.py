"""The structures of `poem_model.h`."""

from ctypes import Structure, c_char_p, c_float, c_int32, c_size_t, c_void_p


class Cloud(Structure):
    _fields_ = (
        ("points", c_void_p),
        ("count", c_int32),
        ("doubles", c_int32),
        ("stride", c_size_t),
        ("up", c_char_p),
        ("raw_channels", c_int32),
        ("organised", c_int32),
        ("fields", c_void_p),
        ("find_objects", c_int32),
    )


class Field(Structure):
    _fields_ = (("offset", c_size_t), ("type", c_int32))


class Result(Structure):
    _fields_ = (
        ("confidence", c_float),
        ("unknown", c_int32),
        ("points", c_int32),
        ("dropped", c_int32),
        ("runs", c_int32),
        ("object_count", c_int32),
        ("inputs", c_void_p),
        ("objects", c_void_p),
        ("members", c_void_p),
    )
