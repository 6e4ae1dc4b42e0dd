"""Round-trips models through `import`: all of torchvision's classifiers and a spread of timm's, or those named.

python benchmarks/imports.py [torchvision:NAME | timm:NAME]...
"""

import sys
import tempfile
from pathlib import Path

import torch
from torchvision import models

import archdsl
from archdsl.interop.importer import named_model

TIMM = """
resnet50 resnet26d seresnext26d_32x4d ecaresnet26t resnest14d res2net50_26w_4s skresnet18 efficientnet_b0
tf_efficientnet_b0 mixnet_s mobilenetv3_large_100 mobilenetv4_conv_small ghostnet_100 regnety_002 repvgg_a0
convnext_atto convnextv2_atto dla34 dpn68 hrnet_w18_small inception_v4 legacy_xception cspdarknet53 ese_vovnet19b_dw
rexnet_100 vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 mixer_s32_224 resmlp_12_224 gmlp_ti16_224
poolformer_s12 convmixer_768_32 pit_ti_224 pvt_v2_b0 edgenext_xx_small inception_next_tiny fastvit_t8 mobilevit_xxs
nf_resnet26 levit_128s
"""


@torch.no_grad()
def round_trip(source: str, path: Path) -> int:
    """The lines of the spec."""
    model, shape = named_model(source)
    path.write_text(archdsl.from_module(model, shape))
    with torch.device("meta"):
        ours = archdsl.load(path)
    ours.load_state_dict(model.state_dict(), strict=True, assign=True)
    for batch in (1, 2):
        x = torch.randn(batch, *shape)
        found, expected = ours.eval()(x), model.eval()(x)
        assert (found - expected).norm() <= 1e-4 * expected.norm()
    return len(path.read_text().splitlines())


if __name__ == "__main__":
    everything = [
        *(f"torchvision:{name}" for name in models.list_models(models)),
        *(f"timm:{name}" for name in TIMM.split()),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for source in sys.argv[1:] or everything:
            try:
                print(f"ok {source}: {round_trip(source, Path(folder, 'net.arch'))} lines", flush=True)
            except archdsl.ArchError as problem:
                print(f"no {source}: {problem.diagnostics[0].message}", flush=True)
