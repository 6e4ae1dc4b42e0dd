"""Seeded random specs, rich in the patterns that the generator and the rewrites must tell apart."""

import random


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.labels = 0
        self.blocks = []

    def pick(self, *options):
        return self.random.choice(options)

    def width(self):
        return self.pick(1, 3, 5, 12, 16, 17, 24, 40, 70)

    def label(self):
        self.labels += 1
        return f"l{self.labels}"

    def bias(self):
        return self.pick("", ", bias = false")

    def norm(self):
        return self.pick("batchnorm", "batchnorm", "batchnorm(eps = 1e-2, momentum = 0.3)", "batchnorm(affine = false)")

    def same_shape(self, depth=0):
        """Steps that keep the shape."""
        simple = [
            lambda: f"conv(channels, 3, padding = 1{self.bias()})",
            lambda: f"conv(channels, 3, padding = 1{self.bias()}) -> {self.norm()} -> relu",
            lambda: f"conv(channels, 1{self.bias()}) -> relu",
            lambda: f"{self.norm()} -> relu -> conv(channels, 1{self.bias()})",
            lambda: self.pick("conv(channels, 3, padding = 2, dilation = 2)", "conv(channels, 2, padding = 'same')"),
            lambda: "conv(channels, [1, 3], padding = [0, 1], groups = channels)",
            lambda: f"maxpool({self.pick(2, 3)}, stride = 1, padding = 'same')",
            lambda: self.pick(
                "relu", "sigmoid", "tanh", "gelu", "silu", "leaky_relu(0.1)", "identity", "scale(0.5)", "{}"
            ),
            self.norm,
        ]
        nested = [
            lambda: f"add [identity, {self.same_shape(depth + 1)}]",
            lambda: f"add [{self.label()}: {self.same_shape(depth + 1)}, {self.same_shape(depth + 1)}]",
            lambda: f"{self.label()}: {{ {self.same_shape(depth + 1)} -> {self.same_shape(depth + 1)} }}",
            lambda: f"repeat {self.pick(2, 3)} {{ {self.block(self.same_shape(2))} }}",
            lambda: "mul [identity, global_avgpool(keepdim = true) -> conv(channels, 1) -> sigmoid]",
            lambda: self.skip(depth + 1),
            lambda: self.shared(depth + 1),
            self.mixture,
        ]
        return self.pick(*simple, *(nested if depth < 2 else ()))()

    def block(self, steps):
        self.blocks.append(f"block B{len(self.blocks)} {{ {steps} }}")
        return f"B{len(self.blocks) - 1}"

    def skip(self, depth):
        label = self.label()
        first = self.pick(f"{label}: {{ {self.same_shape(depth)} }}", f"{{ {label}: batchnorm -> tanh }}")
        return f"{first} -> {self.same_shape(depth)} -> {self.pick('add', 'mul')} [identity, @{label}]"

    def shared(self, depth):
        label = self.label()
        return f"{label}: {{ {self.same_shape(depth)} }} -> tanh -> reuse {label}"

    def mixture(self):
        count, stacked, weights = self.pick(2, 3, 4), self.label(), self.label()
        kinds = ", ".join(self.same_shape(2) for _ in range(count))
        first = self.pick("", "normalize(p = 1, eps = 1e-3) -> ", "normalize(eps = 1e-3) -> ", "tanh -> ")
        gates = f"mean(keep = 0) -> {first}linear(5) -> relu -> linear({count}) -> {self.pick('softmax', 'sigmoid')}"
        steps = f"{stacked}: stack [{kinds}] -> {weights}: {{ {gates} }} -> weighted_sum [@{stacked}, @{weights}]"
        return self.pick(steps, f"add [identity, {steps}]")

    def reshaping(self):
        def dense():
            unit = (
                f"{self.norm()} -> relu -> conv({self.width()}, {self.pick('1', '1', '3, padding = 1')}{self.bias()})"
            )
            order = self.pick("identity, {}", "identity, {}", "{}, identity")
            return f"repeat {self.pick(1, 2, 3)} {{ concat [{order.format(f'{unit} -> {self.block(self.same_shape(2))}')}] }}"

        def shrink():
            pool = self.pick(
                "maxpool(2)", "maxpool(3, 2, 1)", "avgpool(2)", "maxpool(2, 2, 1, true)", "conv(6, 3, 2, 1)"
            )
            before = self.pick("", f"{self.norm()} -> relu -> conv({self.width()}, 1) -> ", "batchnorm -> ")
            return f"if min(size) > 1 {{ {before}{pool} }}"

        return self.pick(dense, dense, shrink, shrink, lambda: f"conv({self.width()}, 3, padding = 1) -> relu")()

    def spec(self):
        steps = [self.pick(self.same_shape, self.reshaping)() for _ in range(self.random.randint(2, 6))]
        head = self.pick("global_avgpool", "flatten", "batchnorm -> relu -> global_maxpool")
        size = self.pick("2x2", "4x4", "5x7", "8x8", "9x9", "13x6")
        body = "\n".join([*steps, head, f"linear({self.pick(7, 90)}) -> relu -> linear(3)"])
        return "\n".join(
            [*self.blocks, f"network Net(input = {self.pick(1, 3, 20)}x{size}) {{\ninit 'kaiming'\n{body}\n}}\n"]
        )


def random_spec(seed):
    return Writer(seed).spec()


def block_spec(seed):
    """Blocks with options, loops and labels, each used several times with other arguments."""
    choose = random.Random(seed)
    labels = (f"l{number}" for number in range(999))
    blocks = []

    def pick(*options):
        return choose.choice(options)

    def call(counter="1"):
        numbers = [
            pick("n", "0", "1", "2", "3", "6", counter, f"2 if {counter} == 0 else 1"),
            pick("w", "4", "8", "2 * w", f"4 + 4 * {counter}", f"[8, 4, 12][{counter} % 3]", "classes"),
            pick("act", "relu", "identity", "leaky_relu(0.2)", "batchnorm", f"[relu, tanh][{counter} % 2]"),
        ]
        return f"{choose.choice(blocks)}({', '.join(numbers)}, classes)" if blocks else f"conv({numbers[1]}, 1)"

    def step(depth, may_label):
        def inner(may_label=may_label):
            return " -> ".join(step(depth + 1, may_label) for _ in range(pick(1, 1, 2)))

        simple = [
            lambda: pick("conv(w, 1)", "conv(channels, 2 * n + 1, padding = n)", "conv(2 * w, 1, bias = n > 1)"),
            lambda: pick("act", "relu", "batchnorm", "scale(1 + n / 7)", "shift(n - 2)", "maxpool(3, 1, 1)"),
            lambda: pick("upsample(size = shape_of(@in)[1:])", "if shape == shape_of(@in) { add [@in, identity] }"),
            call,
        ]
        nested = [
            lambda: f"if {pick('n > 1', 'n > 0', 'w != channels', 'act == relu')} {{ {inner()} }}",
            lambda: f"if n % 2 {{ {inner()} }} else {{ {inner()} }}",
            lambda: f"repeat {pick('n', '2')} {{ {inner(False)} }}",
            lambda: f"for i in range(n) {{ {call('i')} }}",
            lambda: f"{{ {inner(True)} }}",
            lambda: f"concat [identity, {inner()}] -> conv(w, 1)",
            lambda: f"concat [tanh, {call('i')} for i in range(n)] -> conv(w, 1)",
        ]
        labelled = [
            lambda: f"{next(labels)}: {{ {inner()} }}",
            lambda: f'for i in range(n) {{ "{next(labels)}_{{i + n}}": {call("i")} }}',
            lambda: f'for i in range(2) {{ "{next(labels)}_{{i}}": repeat n + i {{ {call("i")} }} }}',
            lambda: f"mul [identity, {next(labels)}: param([channels, 1, 1], init = 1 + n)]",
            lambda: "{0}: {{ c: conv(w, 1) -> act }} -> add [identity, @{0}.c]".format(next(labels)),
            lambda: "{0}: conv(channels, 1) -> reuse {0}".format(next(labels)),
        ]
        return pick(*simple, *(nested + labelled * may_label if depth < 2 else ()))()

    texts = []
    for number in range(pick(1, 2)):
        body = "\n".join(step(number, True) for _ in range(pick(1, 2, 3)))
        texts.append(f"block B{number}(n, w, act, classes) {{\n{body}\n}}")
        blocks.append(f"B{number}")
    uses = [pick(call, lambda: f"for i in range({pick(2, 3, 5)}) {{ {call('i')} }}")() for _ in range(pick(2, 3))]
    head = "network Net(input = 4x3x3, n = 2, w = 4, act = tanh, classes = 8) {"
    return "\n".join([*texts, head, *uses, "conv(classes, 1)", "}\n"])
