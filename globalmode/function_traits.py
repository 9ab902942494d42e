"""What the fast path has to know about each torch function."""

from dataclasses import dataclass
from typing import Any

import torch

from globalmode import _torch
from globalmode.cache import Cache

# These ask about a tensor or its place in autograd. A rank may call them alone.
_QUESTIONS = """
    __get__ __set__ __delete__ __len__ __hash__ __dir__ numel nelement stride storage_offset element_size
    dim size ndimension dim_order is_contiguous is_floating_point is_complex is_signed is_conj is_neg
    is_inference is_same_size get_device requires_grad_ retain_grad register_hook
    register_post_accumulate_grad_hook result_type has_names _is_view _has_compatible_shallow_copy_type
    __dlpack_device__
"""
_VIEW_PROPERTIES = "T mT H mH real imag"

# The value of a number among these functions' arguments decides nothing.
_ELEMENTWISE = """
    add radd iadd sub rsub isub subtract mul rmul imul multiply div rdiv idiv truediv rtruediv itruediv
    divide true_divide floordiv rfloordiv floor_divide mod remainder fmod pow rpow ipow eq ne lt le gt ge
    and rand or ror xor rxor clamp clip clamp_min clamp_max maximum minimum masked_fill where lerp addcmul
    addcdiv fill
"""

# Called on pieces, these give the piece of their result: no other argument names a size that may be split.
_PIECEWISE = f"""{_ELEMENTWISE}
    neg abs invert logical_not logical_and logical_or exp log log1p sqrt rsqrt square sin cos erf tanh
    sigmoid relu relu6 gelu silu mish elu leaky_relu hardtanh hardswish softplus linear matmul rmatmul mm
    bmm addmm baddbmm einsum conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    layer_norm group_norm rms_norm batch_norm softmax log_softmax scaled_dot_product_attention embedding cat
    concat stack pad interpolate max_pool2d avg_pool2d adaptive_avg_pool2d
"""

# Their operands may be sent to other ranks. `stages.fixed_home` knows each one that they write to or alias.
_SENDING = f"""{_PIECEWISE}
    bilinear embedding_bag instance_norm prelu multi_head_attention_forward lstm gru rnn_tanh rnn_relu
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell tensordot mv addmv dot outer concatenate hstack vstack
    getitem setitem copy index_select gather cosine_similarity cross_entropy nll_loss kl_div mse_loss l1_loss
    smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits
"""

# What these do to their one tensor follows from its spec and their other arguments.
_CHAINS = """
    view reshape flatten unflatten transpose swapaxes permute movedim t squeeze unsqueeze expand getitem
    narrow select chunk split unbind contiguous clone detach to type float double half bfloat16 long int
    bool cpu dropout sum mean amax argmax cumsum repeat repeat_interleave tril triu flip
"""
_SECOND_IS_PATTERN = "to type_as view_as reshape_as expand_as"
_SCALED_FIRST = "addmm addmv addbmm baddbmm addr"
_RECURRENT = "lstm gru rnn_tanh rnn_relu"

# torch reads these functions' integer tensors straight from memory, past every hook.
_READS_MEMORY = """
    tensor_split _pack_padded_sequence _pad_packed_sequence lstm gru rnn_tanh rnn_relu ctc_loss
    sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor
"""


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


@dataclass(frozen=True, slots=True)
class Traits:
    name: str
    bare_name: str
    """Without underscores, so that `add_` and `__add__` are "add". Empty unless it is one of torch's own."""
    is_question: bool
    any_number: bool
    is_piecewise: bool
    is_chain: bool
    writes_first: bool
    second_is_pattern: bool
    first_is_scaled: bool
    reads_memory: bool
    has_state: bool
    may_send: bool
    """Whether a copy on other ranks can stand for an operand that the function reads."""


TRAITS: Cache[Any, Traits] = Cache()


def traits_of(func: Any) -> Traits:
    name = getattr(func, "__name__", type(func).__name__)
    if (
        name == "__get__"
        and (attribute := getattr(func.__self__, "__name__", "")) in _VIEW_PROPERTIES.split()
    ):
        name = attribute
    # Only torch's own functions are known by name; a custom op may be called anything.
    is_torch = name == "__get__" or not hasattr(func, "namespace")
    is_torch = is_torch and (getattr(func, "__module__", None) or "torch").split(".")[0] == "torch"
    is_torch = is_torch and not hasattr(func, "overloads")
    bare = name.strip("_") if is_torch else ""
    is_dunder = name.startswith("__")
    writes_first = name == "__setitem__" or (
        bare[1:] in _ELEMENTWISE.split() and bare.startswith("i") if is_dunder else name.endswith("_")
    )
    traits = Traits(
        name=name,
        bare_name=bare,
        is_question=is_torch and name in _QUESTIONS.split(),
        any_number=bare in _ELEMENTWISE.split(),
        is_piecewise=bare in _PIECEWISE.split() and not writes_first,
        is_chain=bare in f"{_CHAINS} {_SECOND_IS_PATTERN} {_VIEW_PROPERTIES}".split() and not writes_first,
        writes_first=writes_first,
        second_is_pattern=bare in _SECOND_IS_PATTERN.split(),
        first_is_scaled=bare in _SCALED_FIRST.split(),
        reads_memory=is_torch and name in _READS_MEMORY.split(),
        has_state=bare.removesuffix("_cell") in _RECURRENT.split(),
        may_send=bare in _SENDING.split() or _is_functional_op(func),
    )
    return TRAITS.keep(func, traits)


def _is_functional_op(func: Any) -> bool:
    """Of a custom op: by its schema, it neither writes nor makes views. Not all of aten's schemas tell."""
    return _torch.is_op_or_packet(func) and all(
        op.namespace != "aten" and not any(argument.alias_info for argument in _torch.schema(op).arguments)
        for op in _torch.overloads(func)
    )


BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
FUSED_STEPS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
