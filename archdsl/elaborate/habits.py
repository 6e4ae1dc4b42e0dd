"""What PyTorch and Keras call things, and what to write here instead."""

import re

from ..ops import OPS

ARGUMENTS = {
    "dim": "the argument is 'axis', and it counts without the batch axis, so dim = 1 is axis = 0",
    "inplace": "leave it out: archdsl works in place wherever that is safe",
    "activation": "an activation is a step of its own: conv(64, 3) -> relu",
    "filters": "write out_channels, or give the width first with no name",
    "units": "write out_features, or give the width first with no name",
    "num_classes": "the parameter that a data set fills in is called classes",
    **dict.fromkeys(("in_channels", "in_features", "num_features"), "leave it out: input widths are inferred"),
}

SETTINGS = {
    "ema": "for a moving average of the weights, write average = 0.999 in the recipe",
    "batch_size": "write batch",
    "learning_rate": "it is an argument, as in adamw(lr = ...)",
    "scheduler": "write schedule",
    "grad_clip": "write clip",
    "transforms": "write augment",
}
SETTINGS["ema_decay"] = SETTINGS["ema"]

_NAMES = {
    "conv": "write conv(out_channels, kernel_size): the input's width and rank are inferred",
    "convtranspose": "write conv_transpose(out_channels, kernel_size, stride = 2)",
    "linear": "write linear(out_features): the input's width is inferred",
    "batchnorm": "write batchnorm: its width is inferred",
    "adaptiveavgpool": "write global_avgpool, or adaptive_avgpool(size)",
    "sequential": "a chain of steps goes in braces: { conv(64, 3) -> relu }",
    "residual": "write add [identity, ...] with the other branch in place of the dots",
    "x": "the tensor has no name: it flows from step to step, and @in is the block's input",
    "numclasses": "declare a parameter classes, which a data set fills in",
    "transpose": "write permute with all the axes in their new order, without the batch axis: permute(1, 0)",
    "squeeze": "write select(0, axis = ...) to drop an axis of length 1, or flatten",
    "unsqueeze": "write reshape with the new shape, without the batch axis: reshape([1] + shape)",
    "chunk": "write split(parts, index), once for each part",
    "ema": SETTINGS["ema"],
    "adam": "write adamw; with weight_decay = 0 it is Adam",
}
_SYNONYMS = {
    "dense": "linear",
    "fc": "linear",
    "skip": "residual",
    "cat": "concat",
    "bn": "batchnorm",
    "batchnormalization": "batchnorm",
    "maxpooling": "maxpool",
    "swish": "silu",
    "view": "reshape",
    "swapaxes": "transpose",
    "movedim": "transpose",
    "interpolate": "upsample",
    "resize": "upsample",
    "deconv": "convtranspose",
    "stochasticdepth": "droppath",
    "clip": "clamp",
    "gap": "globalavgpool",
    "multiheadattention": "attention",
}


def spelling_of(name: str) -> str | None:
    """A hint for an unknown name that is another library's for something here."""
    key = re.sub(r"[123]d$", "", name.lower().replace("_", ""))
    key = _SYNONYMS.get(key, key)
    op = next((op for op in OPS if op.replace("_", "") == key), None)
    return _NAMES.get(key) or (op and f"write {op}")
