"""The PyTorch operations that may be replayed, by their names in ATen.

Each is a pure function whose outputs' shapes follow from its inputs' shapes. A network that uses
any other on its data is predicted directly.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import torch
from torch.fx.operator_schemas import get_signature_for_torch_op

from patchimp._routes.first_layer.graph import name_set

Operation: TypeAlias = Any  # one overload in ATen, such as `torch.ops.aten.add.Tensor`

# Each output element comes from the same place in the (broadcast) inputs.
ELEMENTWISE = name_set("""
    abs acos add addcdiv addcmul asin asinh atan atan2 bitwise_and bitwise_not bitwise_or
    bitwise_xor ceil celu clamp clamp_max clamp_min clip copy cos cosh deg2rad div divide elu eq
    erf exp expm1 fill floor floor_divide fmod ge gelu gt hardshrink hardsigmoid hardswish
    hardtanh hypot isfinite isinf isnan le leaky_relu lerp log log10 log1p log2 log_sigmoid
    logical_and logical_not logical_or logit lt masked_fill maximum minimum mish mul multiply
    nan_to_num ne neg pow prelu rad2deg reciprocal relu relu6 remainder round rsqrt rsub selu
    sigmoid sign silu sin sinh softplus softshrink sqrt square sub subtract tan tanh threshold to
    _to_copy true_divide trunc type_as where __and__ __or__ __xor__ empty_like full_like ones_like
    zeros_like zero
""")

RESHAPING = name_set("""
    _unsafe_view flatten reshape reshape_as squeeze unflatten unsqueeze view view_as
""")

# These cut along the axis in their argument `dim`.
CUTTING = name_set("chunk narrow select slice split split_with_sizes unbind")

# Each output element is one of the inputs' elements, or a constant.
MOVING = RESHAPING | CUTTING | name_set("""
    cat concat concatenate constant_pad_nd expand flip im2col index index_select movedim pad
    permute pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d repeat
    replication_pad1d replication_pad2d roll rot90 stack swapaxes swapdims t transpose unfold
""")  # fmt: skip

# These reduce over the axes in their argument `dim`.
REDUCING = name_set("amax amin logsumexp max mean median min nanmean nansum prod std sum var")

# These work over the last one, two or three axes, as the digit in the name says.
POOLING = name_set("""
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d
    max_pool2d_with_indices upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d
""")

CONVOLUTIONS = name_set("conv1d conv2d conv3d convolution _convolution")

# These give back their input's values, in evaluation mode.
UNCHANGING = name_set("""
    alias alpha_dropout clone contiguous detach dropout feature_alpha_dropout feature_dropout
    lift_fresh lift_fresh_copy resolve_conj resolve_neg
""")

_OTHERS = name_set("""
    _log_softmax _native_multi_head_attention _softmax _transformer_encoder_layer_fwd _weight_norm
    addmm all any arange argmax argmin baddbmm batch_norm bilinear bmm conv_transpose1d
    conv_transpose2d cosine_similarity cumsum diff dot einsum embedding empty expand_as eye full
    gather glu group_norm gru gru_cell instance_norm layer_norm linalg_norm linalg_vector_norm
    linear linspace log_softmax lstm lstm_cell matmul meshgrid mm mv new_empty new_full new_ones
    new_zeros norm norm_except_dim ones rms_norm rnn_relu rnn_tanh scalar_tensor
    scaled_dot_product_attention softmax sort std_mean tensordot topk tril triu var_mean zeros
""")

ALLOWED = ELEMENTWISE | MOVING | REDUCING | POOLING | CONVOLUTIONS | UNCHANGING | _OTHERS

# What Python may learn of a value that depends on the data. Anything more, and the recording
# could hold just one side of a branch.
HARMLESS_QUESTIONS = name_set("""
    __hash__ __len__ __setitem__ device dim dtype get_device grad_fn is_complex is_contiguous
    is_cpu is_cuda is_floating_point is_leaf is_meta is_nested is_quantized is_sparse layout ndim
    ndimension nelement numel requires_grad shape size type
""")

# Methods of a tensor that hand its elements to a Python function.
CALLBACKS = name_set("apply_ map_ map2_")

# Methods of a tensor that give its elements to Python, and that refuse a tensor of a subclass.
CONVERSIONS = name_set("__array__ numpy tolist")


def name_of(operation: Operation) -> str:
    """Return an operation's name without its overload, such as "add"."""
    return operation.overloadpacket.__name__


@cache
def schema_of(operation: Operation) -> torch.FunctionSchema:
    """Return an operation's declaration, which lists its arguments."""
    _, schemas = get_signature_for_torch_op(operation, return_schemas=True)
    return schemas[0]


def keyword_only(operation: Operation) -> list[str]:
    """Return the names of the arguments that cannot be passed by position."""
    return [argument.name for argument in schema_of(operation).arguments if argument.kwarg_only]


def arguments_by_name(
    operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return every argument of a call in the declared order, with the defaults filled in."""
    declared = schema_of(operation).arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    positional = dict(zip(defaults, args, strict=False))
    return defaults | positional | kwargs


def out_of_place(operation: Operation) -> Operation:
    """Return `add` for `add_`, and so on. An operation with no such twin is returned itself."""
    name = name_of(operation)
    if not name.endswith("_"):
        return operation
    return _overload_like(operation, name.removesuffix("_")) or operation


def in_place(operation: Operation) -> Operation:
    """Return `add_` for `add`, and so on. An operation with no such twin is returned itself."""
    return _overload_like(operation, f"{name_of(operation)}_") or operation


def _overload_like(operation: Operation, name: str) -> Operation | None:
    """Return the same overload of the operation that has another name, if there is one."""
    overloads = getattr(torch.ops.aten, name, None)
    return getattr(overloads, schema_of(operation).overload_name or "default", None)


def can_replay(operation: Operation, arguments: dict[str, Any]) -> bool:
    """Return whether a call is pure, and its outputs' shapes follow from its inputs' shapes."""
    name, schema = name_of(operation), schema_of(operation)
    if operation.namespace != "aten" or name not in ALLOWED or schema.is_mutable:
        return False
    if name == "index":  # a mask's count of cells may depend on the data
        return all(index is None or index.dtype == torch.int64 for index in arguments["indices"])
    if name == "where":  # with a condition alone, it lists the cells that meet it
        return len(arguments) > 1
    if name == "narrow":  # a tensor for its start is read as a number
        return schema.overload_name != "Tensor"
    if name == "instance_norm":  # it may update its running statistics
        return arguments["running_mean"] is None or not arguments["use_input_stats"]
    return not any(arguments.get(switch) for switch in ("train", "training", "dropout_p"))
