import random
import re

import pytest
from random_specs import random_spec

from archdsl.diagnostics import Source
from archdsl.elaborate import bundled_specs, elaborate
from archdsl.ir import walk
from archdsl.syntax.formatter import formatted

MESSY = """

let  a={ 'k' :[ 1,-2 ] [ : :-1 ] , }#why
table t{
|name|宽度|  # heading
|-|-|
| 'long name'|1+ 2|
}



network N( input=3x8x8 ,
  b = (1 , ) ) {

\tc:conv( a . k [1] ,3 )->{}
      # note
  ->add[ @ c,identity ]
if not b { relu }
  else{ dropout( 50% ) }

}"""
TIDY = """\
let a = {'k': [1, -2][::-1],}  #why
table t {
    | name        | 宽度  |  # heading
    |-------------|-------|
    | 'long name' | 1 + 2 |
}

network N(input = 3x8x8,
    b = (1,)) {
    c: conv(a.k[1], 3) -> {}
    # note
        -> add [@c, identity]
    if not b { relu }
    else { dropout(50%) }
}
"""


def tidy(text):
    return formatted(Source("net.arch", text))


def meaning(path):
    program = elaborate(path)
    steps = [
        step.model_dump(exclude={"span", "steps", "branches", "layer", "step"}) for step in walk(program.network.body)
    ]
    return steps, program.network.shapes, program.recipe


def test_the_style():
    assert tidy(MESSY) == TIDY


@pytest.mark.parametrize("seed", range(100))
def test_formatting_twice_is_formatting_once_and_keeps_the_meaning(spec, seed):
    pick, specs = random.Random(seed).choice, [path for name, path in bundled_specs().items() if name != "blocks"]
    clean = specs[seed].read_text() if seed < len(specs) else random_spec(seed)
    text = re.sub(r"(?<=[,(]) ?| (?=->)|(?<=\{) (?=\S*\()", lambda match: pick([" ", "\t ", " "]), clean)
    text = re.sub(r"\n *", lambda match: pick(["\n", "\n\n\n  ", "  # a -> [b\n\t", "\n# c\n "]), text)
    text = re.sub(r"(?m)^([^#'\n]*?) ->", lambda match: match[1] + pick(["->", "\n ->"]), text)
    once = tidy(text)
    assert tidy(once) == once
    assert re.findall("#.*", once) == [comment.rstrip() for comment in re.findall("#.*", text)]
    assert meaning(spec(once, "once.arch")) == meaning(spec(clean, "clean.arch"))


def test_the_command(cli, spec):
    messy, broken = spec(MESSY, "specs/messy.arch"), spec("block {", "broken.arch")
    messy.chmod(0o640)
    assert "would format" in cli("fmt", "--check", "specs", code=1).stdout
    assert messy.read_text() == MESSY
    cli("fmt", broken, "specs", code=1)
    assert (messy.read_text(), messy.stat().st_mode & 0o777, broken.read_text()) == (TIDY, 0o640, "block {")
    cli("fmt", "--check", messy, *bundled_specs().values())
