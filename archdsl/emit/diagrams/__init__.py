"""Pictures of a network.

wiring -> panels -> boxes or volumes -> a drawing with every position fixed -> svg, png or pdf
       -> page, the interactive HTML file
"""

from ...analysis import Report
from ...ir import Network
from .boxes import boxes_drawing, dot_source
from .drawing import DPI
from .page import page_source
from .panels import panels_of
from .volumes import volumes_drawing
from .wiring import root_of


def diagram(
    network: Network,
    kind: str,
    *,
    depth: int | None = None,
    block: str | None = None,
    style: str = "boxes",
    direction: str | None = None,
    dpi: int | None = None,
) -> bytes:
    """A file of this `kind`: svg, png, pdf, dot or html."""
    if kind == "html":
        return page_source(Report(network), root_of(network, block), depth).encode()
    panels = panels_of(network, depth, block, unrolls=style == "volumes")
    if style == "boxes" and kind == "dot":
        return dot_source(panels, direction).encode()
    drawing = boxes_drawing(panels, direction) if style == "boxes" else volumes_drawing(panels[0])
    return drawing.source().encode() if kind == "dot" else drawing.image(kind, dpi or DPI)
