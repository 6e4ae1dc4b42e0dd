"""The size of a network's input that suits a data set's images."""

import numpy as np

from ..ir.recipe import Fit, Stretch, Tiles

# Images of one size keep it, up to this side or the spec's own. Larger ones are photographs, to be scaled down.
LARGEST_KEPT_SIDE = 128
SAME_RATIO = 1.02
USUAL_STRIDE = 32


def input_choices(facts: np.ndarray, own: tuple[int, ...], fit: Fit) -> list[tuple[int, ...]]:
    """Best first, since a network may not take every size. `own` is the spec's input."""
    heights, widths = facts["height"], facts["width"]
    largest = int(heights.max()), int(widths.max())
    has_one_size = (heights.min(), widths.min()) == largest
    ratios = widths / heights
    ratio, own_size = float(np.median(ratios)), own[1:]
    sizes: list[tuple[int, ...]]
    if isinstance(fit, Tiles):
        is_small = largest[0] * largest[1] <= own[1] * own[2]
        size = largest if is_small else (min(largest[0], own[1]), min(largest[1], own[2]))
        sizes = [size, tuple(-(-side // USUAL_STRIDE) * USUAL_STRIDE for side in size), own_size]
    elif has_one_size and max(largest) <= max(LARGEST_KEPT_SIDE, *own_size):
        sizes = [largest]
    elif (
        isinstance(fit, Stretch)
        or ratios.max() > SAME_RATIO * ratios.min()
        or 1 / SAME_RATIO <= ratio * own[1] / own[2] <= SAME_RATIO
    ):
        sizes = [own_size]
    else:
        # The short side is the spec's. Small images stay as they are, if the network takes that.
        shorts = dict.fromkeys([min(*largest, *own_size), min(own_size)])
        sizes = [(round(short * max(1, 1 / ratio)), round(short * max(1, ratio))) for short in shorts]
        sizes += [tuple(max(1, round(side / USUAL_STRIDE)) * USUAL_STRIDE for side in sizes[-1]), own_size]
    return [(int(facts["channels"].max()), *size) for size in dict.fromkeys(sizes)]
