"""Which names a step may take in the compiled module."""

import keyword

from ..diagnostics import error

MAX_LENGTH = 200
# The public attributes of nn.Sequential. A submodule with one of these names would be hidden by it.
TAKEN_BY_TORCH = frozenset(
    """T_destination add_module append apply bfloat16 buffers call_super_init children compile cpu cuda double
    dump_patches eval extend extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half
    insert ipu load_state_dict modules mtia named_buffers named_children named_modules named_parameters parameters
    pop register_backward_hook register_buffer register_forward_hook register_forward_pre_hook
    register_full_backward_hook register_full_backward_pre_hook register_load_state_dict_post_hook
    register_load_state_dict_pre_hook register_module register_parameter register_state_dict_post_hook
    register_state_dict_pre_hook requires_grad_ set_extra_state set_submodule share_memory state_dict to to_empty
    train training type xpu zero_grad""".split()  # noqa: SIM905
)


def check_label(label: str) -> None:
    if not label or len(label) > MAX_LENGTH:
        reason = f"a label has 1 to {MAX_LENGTH} characters"
    elif "." in label:
        reason = "a dot separates the levels of a checkpoint's keys"
    elif not label.isprintable():
        reason = "it holds a control character"
    elif keyword.iskeyword(label):
        reason = "it is a Python keyword"
    elif label in TAKEN_BY_TORCH or label.startswith("_"):
        reason = "PyTorch's modules use that name themselves"
    else:
        return
    raise error("label", f"{label[:MAX_LENGTH]!r} can't be a label: {reason}")
