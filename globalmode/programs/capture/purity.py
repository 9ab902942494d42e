"""Which code written in C may be skipped by a replay: it has no effect, and reads only its arguments.

Python code needs no such list, since `tracer` sees each line of it. What is not listed here is refused.
"""

import collections
import contextvars
import functools
import operator
import re
import threading
import types
from typing import Any

import numpy as np
import torch

from globalmode._torch import guards
from globalmode.function_traits import words

ATOMS = frozenset(
    [
        *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
        *(torch.dtype, torch.device, torch.layout, torch.memory_format),
        *(kind for kind in np.sctypeDict.values() if issubclass(kind, np.number | np.bool_)),
    ]
)
"""Immutable values that hold nothing else."""

CONSTANTS = (
    *(*ATOMS, torch.finfo, torch.iinfo, np.dtype, np.ufunc, type(np.prod), re.Pattern, types.CodeType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType, types.GenericAlias, types.UnionType),
    *(type(threading.Lock()), type(threading.RLock()), type(vars(collections.namedtuple("_", "a"))["a"])),
    *(guards.FunctionTable, torch.distributed.ProcessGroup),
)
"""Objects of which only the identity matters."""

HOLDERS = (
    *(object, list, tuple, set, frozenset, dict, collections.OrderedDict, collections.defaultdict),
    *(collections.deque, slice, property, staticmethod, classmethod, functools.partial),
    *(types.CellType, types.MethodType, types.MethodWrapperType, types.MappingProxyType),
    *(types.SimpleNamespace, operator.itemgetter),
)
"""Types that have no state but the objects that they refer to."""

_PURE_MODULES = words(
    """builtins math cmath operator _operator itertools functools _functools collections _collections abc
    _abc types typing _typing weakref _weakref _contextvars _warnings numpy torch.return_types"""
)
_IMPURE_BUILTINS = words("print input open eval exec globals locals breakpoint dir")
_PURE_FUNCTIONS = words(
    """exc_info exception get_ident getrecursionlimit intern _has_torch_function _has_torch_function_unary
    _has_torch_function_variadic _log_api_usage_once _get_tracing_state _get_dispatch_mode
    _len_torch_dispatch_stack _len_torch_function_stack _is_torch_function_mode_enabled is_grad_enabled
    is_autocast_enabled get_autocast_dtype is_autocast_cache_enabled _is_autocast_available
    set_autocast_enabled set_autocast_dtype set_autocast_cache_enabled clear_autocast_cache
    autocast_increment_nesting autocast_decrement_nesting _is_any_autocast_enabled
    _set_grad_enabled"""
)
"""By name. torch's are questions that a program's key answers, or settings that each node records."""

_OF_CLASSES = words("__new__ __instancecheck__ __subclasscheck__ __subclasshook__ __class_getitem__ mro")
_PURE_RECEIVERS = (
    *(*ATOMS, list, tuple, set, frozenset, dict, collections.deque, slice, property, np.ufunc),
    *(types.MappingProxyType, types.GeneratorType, re.Pattern, re.Match, contextvars.ContextVar),
    *(type(threading.Lock()), type(threading.RLock())),
)
_PURE_CLASSES = (
    *(torch.dtype, torch.device, torch.Size, torch.finfo, torch.iinfo, torch.layout, torch.memory_format),
    *(torch.Generator, torch.Tensor.__base__, torch.ScriptObject, torch.ScriptModule),
    *(guards.FunctionTable, torch.distributed.ProcessGroup, re.Pattern, threading.local),
)
_GETTER = re.compile(r"_?(\w+_)?(is|get|has|are)[_A-Z]\w*")


def is_pure_call(func: Any) -> bool:
    owner = func.__self__
    if isinstance(owner, type):
        return func.__name__ in _OF_CLASSES or owner.__module__ in _PURE_MODULES
    if isinstance(owner, _PURE_RECEIVERS) and owner is not None:
        return not func.__name__.startswith("__reduce")
    if func.__name__ in _PURE_FUNCTIONS:
        return True
    return func.__module__ in _PURE_MODULES and func.__name__ not in _IMPURE_BUILTINS


def copies_attributes(func: Any) -> bool:
    """Whether it is the method with which `copy` takes all attributes of an ordinary object."""
    return func.__name__ == "__reduce_ex__" and native_base(type(func.__self__)) in HOLDERS


def is_torch_function(func: Any) -> bool:
    """Whether a call of it may be one that the recorder is told of."""
    return isinstance(func.__self__, torch.Tensor) or (func.__module__ or "").partition(".")[0] == "torch"


def is_setting(func: Any) -> bool:
    """Whether it is one of torch's questions about a global setting, which a guard can ask again."""
    if not is_torch_function(func) or not _GETTER.fullmatch(func.__name__):
        return False
    try:
        return type(func()) in ATOMS
    except (TypeError, RuntimeError):
        return False


def is_pure_class(cls: type) -> bool:
    """Whether making an instance of a class written in C, and using that, has no effect."""
    is_enum, is_tensor_type = hasattr(cls, "__members__"), type(cls) is type(torch.LongTensor)
    is_listed = cls.__module__ in _PURE_MODULES or cls in _PURE_CLASSES
    return is_listed or is_enum or is_tensor_type or issubclass(cls, torch.Type)  # TorchScript's types


def native_base(cls: type) -> type:
    """The nearest class written in C, which decides what an instance holds beside its attributes."""
    is_python = cls.__flags__ & _HEAP_TYPE and not cls.__flags__ & _IMMUTABLE_TYPE
    is_bound = type(vars(cls).get("__init__")).__name__ == "instancemethod"  # by pybind11
    if is_python and not is_bound and type(vars(cls).get("__new__")) is not types.BuiltinFunctionType:
        return native_base(cls.__base__ or object)
    return cls


_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
