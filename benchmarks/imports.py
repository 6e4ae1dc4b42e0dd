"""Round-trips models through `import`: torchvision's, a spread of timm's and four of transformers', or those named.

python benchmarks/imports.py [--side PIXELS] [--keep FOLDER] [MODEL]...
"""

import argparse
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from torchvision import models

import archdsl
from archdsl.comparing import differences, outputs_of
from archdsl.interop.importer import named_model

# A small variant from each of 91 of timm's 100 model files, and a few more. The other nine have only large models.
TIMM = """
resnet50 resnet26d seresnext26d_32x4d ecaresnet26t resnest14d res2net50_26w_4s skresnet18 efficientnet_b0
tf_efficientnet_b0 mixnet_s mobilenetv3_large_100 mobilenetv4_conv_small ghostnet_100 regnety_002 repvgg_a0
convnext_atto convnextv2_atto dla34 dpn68 hrnet_w18_small inception_v4 legacy_xception cspdarknet53 ese_vovnet19b_dw
rexnet_100 vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 mixer_s32_224 resmlp_12_224 gmlp_ti16_224
poolformer_s12 convmixer_768_32 pit_ti_224 pvt_v2_b0 edgenext_xx_small inception_next_tiny fastvit_t8 mobilevit_xxs
nf_resnet26 levit_128s beit_base_patch16_224 botnet26t_256 cait_xxs24_224 coat_lite_tiny convit_tiny cpubone_nano
crossvit_9_240 csatv2 cspnext_tiny davit_tiny densenetblur121d efficientformer_l1 efficientformerv2_s0 efficientvim_m1
efficientvit_b0 efficientvit_m0 emo_1m eva02_tiny_patch14_224 fasternet_t0 focalnet_tiny_srf gcvit_xxtiny hardcorenas_a
hgnetv2_b0 hiera_tiny_224 sam2_hiera_tiny iformer_t inception_v3 lcnetv2_small lowformer_b0 mambaout_femto
coatnet_nano_rw_224 mvitv2_tiny nest_tiny nextvit_small rdnet_tiny repghostnet_050 repvit_m0_9 resnetv2_50x1_bit
selecsls42 legacy_seresnet18 sequencer2d_s shvit_s1 starnet_s050 swiftformer_xs swin_tiny_patch4_window7_224
swinv2_tiny_window8_256 swinv2_cr_tiny_224 tiny_vit_5m_224 tinynext_t tnt_s_patch16_224 tresnet_m twins_svt_small vgg11
visformer_tiny vit_tiny_r_s16_p8_224 vit_relpos_small_patch16_224 vitamin_small_224 volo_d1_224 xception41
xcit_nano_12_p16_224
"""
# Built from their configuration classes, so that nothing is downloaded.
TRANSFORMERS = {
    "ResNetForImageClassification": {},
    "ViTForImageClassification": {},
    "Dinov2Model": {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518},
    "SegformerForSemanticSegmentation": {"num_labels": 150},
}


def model_of(source: str, side: int | None) -> tuple[torch.nn.Module, tuple[int, ...]]:
    """With `side`, a smaller input for the models that take one."""
    if side and source.startswith("torchvision:vit"):
        side = side // 16 * 14 if source.endswith("14") else side
        source += f"(image_size={side})"
    if source in TRANSFORMERS:
        kind = getattr(transformers, source)
        model, shape = kind(kind.config_class(**TRANSFORMERS[source])), (3, 224, 224)
    else:
        model, shape = named_model(source)
    if side:
        with suppress(Exception), torch.no_grad():
            for training in (False, True):
                model.train(training)(torch.randn(2, 3, side, side))
            shape = (3, side, side)
    return model, shape


def round_trip(model: torch.nn.Module, shape: tuple[int, ...], path: Path) -> list[str]:
    """What differs between the model and its spec."""
    path.write_text(archdsl.from_module(model, shape))
    ours = archdsl.load(path)
    ours.load_state_dict(model.state_dict(), strict=True)
    x = torch.randn(2, *shape)
    with torch.no_grad():
        found, expected = ({"output": next(iter(outputs_of(each.eval()(x)).values()))} for each in (ours, model))
    return list(differences(found, expected, 1e-4).values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--side", type=int, help="use images of this size for the models that take them")
    parser.add_argument("--keep", type=Path, help="leave the specs in this folder")
    parser.add_argument("sources", nargs="*", metavar="MODEL")
    options = parser.parse_args()
    everything = [
        *(f"timm:{name}" for name in TIMM.split()),
        *TRANSFORMERS,
        *(f"torchvision:{name}" for name in models.list_models(models.segmentation) + models.list_models(models)),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for source in options.sources or everything:
            path = Path(options.keep or folder, f"{source.replace(':', '_').replace('/', '_')}.arch")
            try:
                problems = round_trip(*model_of(source, options.side), path)
            except archdsl.ArchError as problem:
                problems = [problem.diagnostics[0].message]
            verdict = problems[0] if problems else f"{len(path.read_text().splitlines())} lines"
            print(f"{'no' if problems else 'ok'} {source}: {verdict}", flush=True)
