"""An op under autocast.

Autocast is off where an op runs on pieces, on fake tensors and in compiled code. So a call under autocast
goes to a twin of the op, one for each setting, which turns it on again around the op's kernel.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from globalmode import _torch
from globalmode._torch import Op, library, overloads, tree_map
from globalmode.custom_op.derived import Body, StandIn, device_of, tensors_in
from globalmode.custom_op.transforms import Transforms
from globalmode.rules.table import RULES, rule_for

Setting = tuple[tuple[str, torch.dtype], ...]


def install(transforms: Transforms, derived_fake: Body, options: dict[str, Any]) -> None:
    """`options` are those with which `torch.library.custom_op` made the definition."""
    op = overloads(transforms.definition)[0]
    twins: dict[Setting, Any] = {}

    def kernel(key: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _torch.is_in_transform():  # the call comes here again below the last transform
            return op.redispatch(keys.remove(key), *args, **kwargs)
        setting = library.autocast_dtypes()
        if setting not in twins:
            twins[setting] = _twin(op, transforms, derived_fake, options, setting)
        return twins[setting](*args, **kwargs)

    for key in library.autocast_keys().values():
        library.set_kernel(transforms.definition, key.name, partial(kernel, key))


def _twin(op: Op, transforms: Transforms, derived_fake: Body, options: Any, setting: Setting) -> Any:
    definition = transforms.definition

    def run(*args: Any, **kwargs: Any) -> Any:
        with _under(setting):
            return library.run_kernel(definition, device_of(tensors_in(args)), args, kwargs)

    def fake(*args: Any, **kwargs: Any) -> Any:
        registered = library.registered_fake(definition)
        with _under(setting):
            result = registered(*args, **kwargs)
            # A user's fake is seldom written with autocast in mind, so the function gives the dtypes.
            if registered is not derived_fake:
                with suppress(Exception), StandIn(1):
                    seen = transforms.body(*args, **kwargs)
                    return tree_map(lambda tensor, like: tensor.to(like.dtype), result, seen)
        return result

    suffix = "_".join(f"{device}_{str(dtype).removeprefix('torch.')}" for device, dtype in setting)
    twin = torch.library.custom_op(f"{op.name()}_autocast_{suffix}", run, **options)
    twin.register_fake(fake)
    transforms.install_autograd(twin)
    rule_for(overloads(twin)[0])(lambda *args, **kwargs: RULES[op](*args, **kwargs) if op in RULES else None)
    return twin


@contextmanager
def _under(setting: Setting) -> Iterator[None]:
    with ExitStack() as stack:
        for device_type, dtype in setting:
            # A cast kept from here, outside autograd, would be given to later ops on the same weight.
            stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
        yield
