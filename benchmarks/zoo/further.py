"""Further architectures, chosen for what people ship and for new operator forms. All have random weights."""

import torch
from recipe import SAMPLES, Export, fields, like_trained, noise, photographs, random_tokens, recipe, warm

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}


def classifier(module, size):
    images = photographs(size)
    return Export(warm(like_trained(module), images), {"image": images}, ["logits"])


def from_timm(name, size, **options):
    import timm

    return classifier(timm.create_model(name, num_classes=100, **options), size)


def from_transformers(name, **config):
    import transformers

    model = getattr(transformers, name)
    return like_trained(model(model.config_class(**config)))


def waves(length):
    """Chirps in noise."""
    time = torch.linspace(0, 1, length)
    return [0.4 * torch.sin(300 * (n + 1) * time**2) + 0.05 * torch.randn(1, length) for n in range(SAMPLES)]


# timm


@recipe("legacy")
def mobilenet_v3():
    return from_timm("tf_mobilenetv3_small_075", 96)


@recipe("legacy")
def regnet():
    return from_timm("regnety_002", 64)


@recipe("legacy")
def ghostnet_v2():
    return from_timm("ghostnetv2_100", 64)


@recipe()
def resnest():
    return from_timm("resnest14d", 64, channels=(16, 32, 64, 128))


@recipe("legacy")
def mobilevit():
    return from_timm("mobilevit_xxs", 128)


@recipe("legacy")
def efficientvit():
    return from_timm("efficientvit_b0", 128)


@recipe("legacy")
def levit():
    return from_timm("levit_128s", 128, img_size=128, depth=(1, 1, 1))


@recipe()
def maxvit():
    return from_timm("maxvit_pico_rw_256", 128, img_size=128, depths=(1, 1), embed_dim=(32, 64))


@recipe()
def mlp_mixer():
    from timm.models.mlp_mixer import MlpMixer

    return classifier(MlpMixer(num_classes=100, img_size=96, num_blocks=2, embed_dim=64), 96)


@recipe()
def edgenext():
    return from_timm("edgenext_xx_small", 64, depths=(1, 2, 1, 1))


@recipe("legacy")
def poolformer():
    from timm.models.metaformer import GroupNorm1, MetaFormer

    sizes = {"depths": (1, 1, 1, 1), "dims": (16, 32, 64, 128), "num_classes": 100}
    return classifier(MetaFormer(**sizes, norm_layers=GroupNorm1, use_mlp_head=False), 64)


@recipe()
def eva02():
    return from_timm("eva02_tiny_patch14_224", 56, img_size=56, depth=2)


# torchvision


@recipe()
def densenet():
    from torchvision.models import DenseNet

    return classifier(DenseNet(16, (2, 3, 2), 32, num_classes=100), 64)


@recipe("legacy")
def inception():
    from torchvision.models import GoogLeNet

    return classifier(GoogLeNet(100, aux_logits=False, transform_input=True, init_weights=True), 96)


@recipe("legacy")
def deeplab_v3():
    from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large

    images = photographs(96)
    model = like_trained(deeplabv3_mobilenet_v3_large(weights_backbone=None))
    return Export(warm(model, images), {"image": images}, *fields("out"))


@recipe()
def r2plus1d():
    from torchvision.models.video import resnet

    model = resnet.VideoResNet(resnet.BasicBlock, [resnet.Conv2Plus1D] * 4, [1] * 4, resnet.R2Plus1dStem)
    model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(128, 100)
    clips = [torch.stack([image.roll(frame, -1) for frame in range(4)], 2) for image in photographs(32)]
    return Export(warm(like_trained(model), clips), {"clip": clips}, ["logits"])


@recipe("legacy")
def raft():
    from torchvision.models.optical_flow import raft_small

    images = photographs(128, 0.5, 0.5)
    frames = {"first": images, "second": [image.roll((2, 3), (2, 3)) for image in images]}
    return Export(raft_small(), frames, ["flow"], lambda model, *pair: model(*pair, num_flow_updates=2)[-1])


@recipe("legacy")
def fcos():
    from torchvision.models import resnet18
    from torchvision.models.detection import FCOS
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.backbone_utils import BackboneWithFPN

    images = photographs(96, 0.0, 1.0)
    backbone = BackboneWithFPN(resnet18(), {"layer2": "0", "layer3": "1"}, [128, 256], 64)
    anchors = AnchorGenerator(((8,), (16,), (32,)), ((1.0,),) * 3)
    model = FCOS(warm(like_trained(backbone), images), 3, 96, 96, anchor_generator=anchors, score_thresh=0.05)
    names = ["boxes", "scores", "labels"]
    return Export(model, {"image": images}, names, lambda model, x: tuple(map(model(x)[0].get, names)))


# transformers


@recipe()
def segformer():
    sizes = {"depths": [1] * 4, "hidden_sizes": [16, 32, 40, 64], "decoder_hidden_size": 64}
    model = from_transformers("SegformerForSemanticSegmentation", **sizes, num_labels=19)
    images = photographs(128)
    return Export(warm(model, images), {"pixel_values": images}, *fields("logits"))


@recipe()
def depth_anything():
    from transformers import Dinov2Config

    backbone = Dinov2Config(**SMALL | {"num_hidden_layers": 4}, image_size=70, out_indices=[1, 2, 3, 4])
    backbone.reshape_hidden_states = False
    sizes = {"reassemble_hidden_size": 64, "neck_hidden_sizes": [16, 32, 48, 64], "fusion_hidden_size": 32}
    model = from_transformers("DepthAnythingForDepthEstimation", backbone_config=backbone, **sizes)
    for layer in (each for each in model.modules() if isinstance(each, torch.nn.Conv2d)):
        torch.nn.init.kaiming_normal_(layer.weight)
    model.head.conv3.weight.abs_()  # Or the last ReLU may leave no depth at all.
    return Export(model, {"pixel_values": photographs(84)}, *fields("predicted_depth"))


@recipe("legacy")
def yolos():
    model = from_transformers(
        "YolosForObjectDetection", **SMALL, image_size=[128, 160], num_detection_tokens=20
    )
    return Export(model, {"pixel_values": photographs(96)}, *fields("logits", "pred_boxes"))


@recipe("legacy")
def rt_detr():
    from transformers import RTDetrResNetConfig

    backbone = RTDetrResNetConfig(
        embedding_size=16,
        hidden_sizes=[16, 32, 48, 64],
        depths=[1] * 4,
        layer_type="basic",
        out_indices=[2, 3, 4],
    )
    model = from_transformers(
        "RTDetrForObjectDetection",
        backbone_config=backbone,
        freeze_backbone_batch_norms=False,
        encoder_in_channels=[32, 48, 64],
        decoder_in_channels=[64] * 3,
        **dict.fromkeys(("encoder_hidden_dim", "d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 64),
        decoder_layers=2,
        num_queries=20,
        num_labels=10,
    )
    images = photographs(128, 0.0, 1.0)
    return Export(warm(model, images), {"pixel_values": images}, *fields("logits", "pred_boxes"))


def sam():
    vision = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 128}
    vision |= {"image_size": 128, "window_size": 3, "global_attn_indexes": [1], "initializer_range": 0.02}
    return from_transformers(
        "SamModel",
        vision_config=vision | {"output_channels": 64, "num_pos_feats": 32},
        prompt_encoder_config={"hidden_size": 64, "image_size": 128},
        mask_decoder_config={"hidden_size": 64, "mlp_dim": 128, "num_attention_heads": 2},
    )


@recipe()
def sam_encoder():
    return Export(sam().vision_encoder, {"pixel_values": photographs(128)}, *fields("last_hidden_state"))


@recipe("legacy")
def sam_decoder():
    def call(model, embeddings, points, labels):
        result = model(image_embeddings=embeddings, input_points=points, input_labels=labels)
        return result.pred_masks, result.iou_scores

    samples = {
        "image_embeddings": noise(1, 64, 8, 8),
        "input_points": [128 * torch.rand(1, 1, 2, 2) for _ in range(SAMPLES)],
        "input_labels": [torch.tensor([[[1, number % 3 - 1]]]) for number in range(SAMPLES)],
    }
    return Export(sam(), samples, ["masks", "iou"], call)


@recipe()
def conformer():
    model = from_transformers("Wav2Vec2ConformerForCTC", **SMALL, conv_dim=[32] * 7, vocab_size=32)
    samples = waves(8000)
    return Export(warm(model, samples), {"input_values": samples}, *fields("logits"))


@recipe("legacy")
def audio_spectrogram():
    model = from_transformers(
        "ASTForAudioClassification", **SMALL, max_length=100, num_mel_bins=64, num_labels=35
    )
    return Export(model, {"input_values": noise(1, 100, 64)}, *fields("logits"))


@recipe("legacy")
def encodec():
    model = from_transformers("EncodecModel", num_filters=4, hidden_size=32)
    samples = {"wave": [wave[None] for wave in waves(3200)]}
    return Export(model, samples, ["restored"], lambda model, wave: model.decoder(model.encoder(wave)))


@recipe()
def hifi_gan():
    blocks = {"resblock_kernel_sizes": [3, 7], "resblock_dilation_sizes": [[1, 3], [1, 5]]}
    model = from_transformers("SpeechT5HifiGan", upsample_initial_channel=64, initializer_range=0.1, **blocks)
    return Export(model, {"spectrogram": noise(1, 16, 80)}, ["wave"])


@recipe()
def mobilebert():
    sizes = {"vocab_size": 1000, "embedding_size": 32, "intra_bottleneck_size": 32, "initializer_range": 0.1}
    model = from_transformers("MobileBertForQuestionAnswering", **SMALL, **sizes, num_feedforward_networks=2)
    return Export(model, random_tokens(32), *fields("start_logits", "end_logits"))


@recipe()
def modernbert():
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
    model = from_transformers(
        "ModernBertModel", **SMALL, **ids, vocab_size=1000, pad_token_id=0, local_attention=24
    )
    return Export(model, random_tokens(32), *fields("last_hidden_state"))


@recipe()
def marian():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 128}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
    ids = {"pad_token_id": 0, "decoder_start_token_id": 0}
    model = from_transformers("MarianMTModel", **sizes, **ids, d_model=64, vocab_size=1000, use_cache=False)
    samples = random_tokens(24) | {"decoder_input_ids": random_tokens(12)["input_ids"]}
    return Export(model, samples, *fields("logits"))


@recipe()
def mamba():
    """The TorchScript exporter writes a file for it that is not valid ONNX."""
    model = from_transformers(
        "MambaForCausalLM", vocab_size=1000, hidden_size=64, num_hidden_layers=2, use_cache=False
    )
    return Export(model, {"input_ids": random_tokens(12)["input_ids"]}, *fields("logits"))


@recipe("legacy")
def rwkv():
    model = from_transformers(
        "RwkvForCausalLM", vocab_size=1000, hidden_size=64, num_hidden_layers=2, use_cache=False
    )
    return Export(model, {"input_ids": random_tokens(12)["input_ids"]}, *fields("logits"))


# diffusers


@recipe("legacy")
def vae_decoder():
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = AutoencoderKL(**blocks, block_out_channels=(32, 64))
    return Export(model, {"latent": noise(1, 4, 16, 16)}, ["image"], lambda model, z: model.decode(z).sample)


@recipe()
def dit():
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=32, num_layers=2, sample_size=16)
    samples = {
        "latent": noise(1, 4, 16, 16),
        "timestep": list(torch.tensor([[999], [700], [400], [150], [0], [550]])),
        "label": list(torch.randint(1000, (SAMPLES, 1))),
    }
    return Export(like_trained(model), samples, *fields("sample"))
