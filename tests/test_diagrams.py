"""Static diagrams. The main test reads a network back from its picture, and compares that with the IR."""

import re
from collections import Counter
from itertools import combinations, pairwise
from xml.etree import ElementTree

import pytest
from pictures import BUNDLED, FORK, bundled, wired
from PIL import Image
from pygraphviz import AGraph
from random_specs import block_spec, random_spec

from archdsl.elaborate import elaborate
from archdsl.emit.diagrams import diagram
from archdsl.emit.diagrams.boxes import boxes_drawing
from archdsl.emit.diagrams.folding import boxes_in
from archdsl.emit.diagrams.lanes import lanes_of
from archdsl.emit.diagrams.panels import panels_of
from archdsl.emit.diagrams.volumes import volumes_drawing, volumes_of
from archdsl.ir import Group, walk

SVG = "{http://www.w3.org/2000/svg}"
UNORDERED = ("add", "mul", "maximum", "minimum", "concat", "stack")


class Terms:
    """Numbers each computation by its op and its inputs' numbers, and counts how often it is done."""

    def __init__(self):
        self.numbers, self.done = {}, Counter()

    def apply(self, op, values, sizes=()):
        term = op, tuple(sorted(values) if op in UNORDERED else values), frozenset(sizes)
        self.done[number := self.numbers.setdefault(term, len(self.numbers))] += 1
        return number


def is_idle(layer):
    return layer.op == "identity" or ("drop" in layer.op and layer.arguments.get("p") == 0)


def run_network(network, terms):
    layers, outputs = wired(network, is_idle)
    known = {tensor: -1 - tensor for tensor in network.inputs.values()}
    for layer, values, sizes in layers:
        known[layer.output] = terms.apply(layer.op, [known[x] for x in values], [known[x] for x in sizes])
    return sorted(known[x] for x in outputs)


def times_in(label):
    return int(found[1]) if (found := re.search(r"(?:[ >]|^)×(\d+)</(?:b|font)>>?$", label)) else 1


def run_picture(graph, terms, inputs):
    """Does what a reader would: follows the arrows, repeats what has a ×, and looks closed boxes up in their panels."""
    panels = {re.search("<b>(.*?)</b>", panel.graph_attr["label"])[1]: panel for panel in graph.subgraphs()}
    looks = {str(node): {name: node.attr[name] for name in ("label", "shape", "style")} for node in graph}
    arrows = {node: [] for node in looks}
    for edge in sorted(graph.edges(), key=lambda edge: re.findall(r"#(\d)", edge.attr["label"] or "")):
        if edge.attr["style"] != "invis":
            arrows[edge[1]].append((str(edge[0]), edge.attr["style"] == "dotted"))

    def run_box(node, known):
        look = looks[node]
        values, sizes = (
            [known[tail] for tail, is_dotted in arrows[node] if is_dotted == kind] for kind in (False, True)
        )
        text = re.sub(r"  <b>.*", "", look["label"].split("<br/>")[-1]).strip("<>")
        count = len(values)
        for turn in range(times_in(look["label"])):
            values = values * count if turn else values
            if look["style"] == "filled":
                values = run_panel(panels[text.split(" (")[0]], values + sizes)
            else:
                for caption in text.split(" → "):
                    values, sizes = [terms.apply(re.match(r"\w+", caption)[0], values, sizes)], []
        return values[0]

    def run_frame(frame, known, inputs, outputs):
        nodes = sorted(map(str, frame), key=lambda node: int(node.removeprefix("box")))
        inner = {str(node): each for each in frame.subgraphs() for node in each}
        entries = {tail for node in nodes for tail, _ in arrows[node]} - set(nodes)
        here = dict(known)
        for turn in range(times_in(frame.graph_attr["label"])):
            if turn:
                [entry] = entries
                here = {entry: here[nodes[-1]]}
            for node in nodes:
                if node in here:
                    continue
                if node in inner:
                    run_frame(inner[node], here, inputs, outputs)
                elif looks[node]["shape"] != "plaintext":
                    here[node] = run_box(node, here)
                elif arrows[node]:
                    outputs.append(here[arrows[node][0][0]])
                else:
                    here[node] = inputs.pop(0)
        known.update((node, here[node]) for node in nodes if node in here)

    def run_panel(panel, inputs):
        run_frame(panel, {}, inputs, outputs := [])
        return outputs

    return sorted(run_panel(next(panel for panel in panels.values() if "box0" in panel), inputs))


def assert_says_the_same(network, **options):
    graph, terms = AGraph(string=diagram(network, "dot", **options).decode()), Terms()
    outputs = run_network(network, terms)
    expected, terms.done = terms.done, Counter()
    assert run_picture(graph, terms, [-1 - tensor for tensor in network.inputs.values()]) == outputs
    assert terms.done == expected
    return Counter(f"{edge[0]}->{edge[1]}" for edge in graph.edges() if edge.attr["style"] != "invis")


def assert_is_legible(drawing):
    texts = [node for node in drawing.nodes if node.look["label"]]
    boxes = {node.name: node for node in drawing.nodes}
    assert not [(a.look["label"], b.look["label"]) for a, b in combinations(texts, 2) if a.overlaps(b)]
    for arrow in drawing.arrows:
        points = list(arrow.points())
        low, high = min(point.imag for point in points), max(point.imag for point in points)
        near = [text for text in texts if not text.name and low < text.top and text.bottom < high]
        assert not [text.look["label"] for text in near if any(map(text.holds, points))]
        for box, end in ((boxes[arrow.tail], points[0]), (boxes[arrow.head], arrow.tip)):
            assert not box.look["label"] or (
                box.left - 3 < end.real < box.right + 3 and box.bottom - 3 < end.imag < box.top + 3
            )


@pytest.mark.parametrize("name", BUNDLED)
def test_the_picture_has_every_edge_and_no_other(name):
    edges = assert_says_the_same(bundled(name))
    drawing = boxes_drawing(panels_of(bundled(name), None, None))
    groups = ElementTree.fromstring(drawing.image("svg")).iter(f"{SVG}g")
    painted = [group for group in groups if group.get("class") == "edge" and group.find(f"{SVG}path") is not None]
    assert Counter(group.find(f"{SVG}title").text for group in painted) == edges
    assert_is_legible(drawing)


@pytest.mark.parametrize(
    "steps",
    [
        FORK,
        'for i in range(4) { "c{i}": conv(4, 1) }\nadd [identity, @c1]',
        "repeat 3 { add [conv(4, 1), @in] }",
        "repeat 3 { sub [conv(4, 1) -> conv(4, 1), identity] -> relu }",
        "repeat 2 { repeat 2 { conv(4, 1) -> dropout(0.1) } -> maxpool(1) }",
        'for i in range(3) { conv(4, 1) -> output "side{i}": conv(2, 1) }',
        'for i in range(3) { "s{i}": { conv(4, 1) -> maxpool(1) } }',
        "add [conv(4, 1), conv(4, 1), conv(4, 1)] -> mul [identity, identity]",
        "a: conv(4, 1) -> b: relu -> add [@a, @b]",
        "repeat 2 { Unit(relu) -> Unit(tanh) } -> conv(2, 1)",
        "identity",
    ],
)
def test_folding_hides_no_edge(net, steps):
    assert_says_the_same(network := elaborate(net(steps, before="block Unit(act) { add [identity, act] }")).network)
    assert_is_legible(boxes_drawing(panels_of(network, None, None)))


@pytest.mark.parametrize("name", ["resnet_unet", "googlenet", "deeplab", "vit"])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_no_arrow_crosses_a_label_at_any_depth(name, depth):
    assert_is_legible(boxes_drawing(panels_of(bundled(name), depth, None)))


def test_a_residual_block_runs_straight_with_its_skips_beside_it():
    drawing = boxes_drawing(panels_of(bundled("vit"), 1, "EncoderLayer"))
    xs = [node.center.real for node in drawing.nodes if node.name]
    assert len(xs) == 8 and max(xs) - min(xs) < 1


@pytest.mark.parametrize("seed", range(6))
def test_random_networks_read_back(spec, seed):
    for write in (random_spec, block_spec):
        assert_says_the_same(elaborate(spec(write(seed))).network)


def test_every_block_draws_in_every_format():
    blocks = {}
    for name in BUNDLED:
        for step in walk(bundled(name).body):
            if type(step) is Group and step.block and step.path:
                blocks.setdefault((step.block, step.steps[0].span.source.name), name)
    assert len(blocks) > 30
    starts = {"svg": b"<?xml", "png": b"\x89PNG", "pdf": b"%PDF", "dot": b"digraph"}
    for (block, _), name in blocks.items():
        assert block.encode() in diagram(bundled(name), "html", block=block)
        for drawing in (
            boxes_drawing(panels_of(bundled(name), None, block)),
            volumes_drawing(*panels_of(bundled(name), None, block, unrolls=True)),
        ):
            assert block in drawing.source()
            assert all(drawing.image(kind, 20).startswith(starts[kind]) for kind in ("svg", "png", "pdf"))
        assert diagram(bundled(name), "dot", block=block).startswith(starts["dot"])


def drawn_text(cli, *arguments):
    cli("graph", *arguments, "-o", "drawn.svg")
    return ["".join(text.itertext()).strip() for text in ElementTree.parse("drawn.svg").iter(f"{SVG}text")]


def test_repeats_are_folded_and_each_variant_of_a_block_is_drawn_once(cli):
    texts = drawn_text(cli, "expnet")
    assert [text for text in texts if text in ("×6", "×8", "×10")] == ["×6", "×10", "×8", "×6"]
    assert texts.count("weighted_sum") == 1
    texts = drawn_text(cli, "resnet50")
    assert {"Bottleneck A", "one of 4 uses", "Bottleneck B", "one of 12 uses"} <= set(texts)
    assert texts.count("downsample") == 1
    assert not [text for text in drawn_text(cli, "vit") if "dropout" in text]


def test_calls_that_differ_only_by_a_list_get_different_names(cli, net):
    block = "block Unit(kernels) { add [identity, conv(4, kernels[0], padding = 'same')] }"
    texts = drawn_text(cli, net("Unit([3]) -> Unit([5])", before=block))
    assert {"Unit A", "Unit B", "conv 3×3, 4", "conv 5×5, 4"} <= set(texts)


def test_an_edge_from_inside_a_closed_block_says_from_where(cli):
    assert {"act1", "layer1", "layer2", "layer3"} <= {
        text.split(":")[0] for text in drawn_text(cli, "resnet_unet", "--depth", 1)
    }


@pytest.mark.parametrize("name", ["unet", "resnet_unet"])
def test_nested_skips_make_a_u(name):
    drawing = boxes_drawing(panels_of(bundled(name), None, None))
    boxes = {node.name: node for node in drawing.nodes}
    ends = [
        (boxes[a.tail].center, boxes[a.head].center) for a in drawing.arrows if "concat" in boxes[a.head].look["label"]
    ]
    skips = [(start, end) for start, end in ends if abs(start.imag - end.imag) < 1]
    assert len(skips) == 4 and max(start.real for start, _ in skips) < min(end.real for _, end in skips)
    drawing = volumes_drawing(*panels_of(bundled(name), None, None, unrolls=True))
    row = [node.center.imag for node in drawing.nodes if node.name]
    bottom = row.index(min(row))
    assert (
        row[:bottom] == sorted(row[:bottom], reverse=True)
        and row[bottom:] == sorted(row[bottom:])
        and row[0] == row[-1] > row[bottom]
    )
    assert len(drawing.arrows) == len(row) - 1 + 4
    assert_is_legible(drawing)


@pytest.mark.parametrize(("direction", "way"), [("down", -1j), ("up", 1j), ("right", 1), ("left", -1)])
def test_directions(direction, way):
    drawing = boxes_drawing(panels_of(bundled("resnet_unet"), None, None), direction)
    assert all(((arrow.tip - arrow.curve[0]) / way).real > 0 for arrow in drawing.arrows)
    assert_is_legible(drawing)


@pytest.mark.parametrize("direction", ["down", "right"])
def test_many_long_edges_run_in_lanes_clear_of_the_boxes(net, direction):
    down = [f"down{level}: conv(4, 1)" for level in range(24)]
    up = [f"sub [identity, @down{level}]" for level in reversed(range(24))]
    (panel,) = panels = panels_of(elaborate(net("\n".join(down + up))).network, None, None)
    assert sorted(lanes_of(list(boxes_in(panel.items)), panel.edges).values()) == list(range(22))
    drawing = boxes_drawing(panels, direction)
    assert len({(arrow.tail, arrow.head, tuple(arrow.curve)) for arrow in drawing.arrows}) == len(panel.edges)
    boxes = [node for node in drawing.nodes if node.name]
    for arrow in drawing.arrows:
        others = [box for box in boxes if box.name not in (arrow.tail, arrow.head)]
        assert not any(box.holds(point) for point in list(arrow.points())[::4] for box in others)


def test_panels_leave_little_room():
    drawing = boxes_drawing(panels_of(bundled("expnet"), None, None))
    panels, whole = [node for node in drawing.nodes if node.look.get("color") == "#888888"], drawing.bounds()
    assert len(panels) == 6 and not any(a.overlaps(b) for a, b in combinations(panels, 2))
    assert sum(panel.width * panel.height for panel in panels) > 0.75 * whole.width * whole.height


def test_vgg_as_volumes_has_the_widths_and_sizes_of_its_paper(cli):
    texts = drawn_text(cli, "vgg16", "--style", "volumes", "--set", "hidden=4096")
    assert [int(text) for text in texts if text.isdigit()] == [
        3,
        *[64] * 3,
        *[128] * 3,
        *[256] * 4,
        *[512] * 8,
        4096,
        4096,
        1000,
    ]
    sizes = [f"{side}×{side}" for side in (224, 112, 56, 28, 14, 7)]
    assert [text for text in texts if "×" in text] == [*sizes, "conv 3×3 → relu", "maxpool 2×2"]
    drawing = volumes_drawing(*panels_of(bundled("vgg16"), None, None, unrolls=True))
    maps = [node for node in drawing.nodes if node.name][:-3]
    assert all(a.right < b.left and a.height >= b.height and a.width <= b.width for a, b in pairwise(maps))


@pytest.mark.parametrize("name", BUNDLED)
def test_the_volumes_are_joined_as_their_tensors_are(name):
    """Several layers may share a volume. Every other edge of values is one arrow."""
    network = bundled(name)
    [panel] = panels_of(network, None, None, unrolls=True)
    of_box, drawing = volumes_of(panel), volumes_drawing(panel)
    names = {volume: f"volume{index}" for index, volume in enumerate(dict.fromkeys(of_box.values()))}
    layers, _ = wired(network, is_idle)
    pairs = {(of_box[panel.makers[x]], of_box[panel.makers[y.output]]) for y, values, _ in layers for x in values}
    expected = {(names[source], names[target]) for source, target in pairs if source is not target}
    assert sorted((arrow.tail, arrow.head) for arrow in drawing.arrows) == sorted(expected)


def test_a_long_row_of_volumes(cli):
    assert drawn_text(cli, "densenet121", "--style", "volumes").count("1024") == 3


def test_dpi(cli):
    cli("graph", "lenet", "-o", "usual.png")
    cli("graph", "lenet", "-o", "fine.png", "--dpi", 288)
    usual, fine = (Image.open(name).size for name in ("usual.png", "fine.png"))
    assert fine == pytest.approx([2 * side for side in usual], abs=3)


@pytest.mark.parametrize("label", ["<b>x</b>", 'a"b', r"a\Nb\n", "a\\", "&amp;", "]]>"])
def test_labels_are_drawn_as_typed(cli, net, label):
    quoted = label.replace("\\", "\\\\")
    path = net(f"'{quoted}': {{ '{quoted}': conv(2, 1) -> maxpool(2) }}")
    assert drawn_text(cli, path).count(label) == 2
    assert label in drawn_text(cli, path, "--style", "volumes", "--depth", 1)
