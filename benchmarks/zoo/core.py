"""The 28 models that htpflow's passes were developed on. Twelve have real weights, from the Hub."""

import math
import shutil
from pathlib import Path

import torch
from recipe import (
    SAMPLES,
    VOICE,
    Export,
    fields,
    like_trained,
    noise,
    phoneme_ids,
    photographs,
    recipe,
    sentences,
    speech,
    warm,
)
from torch import nn

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WHISPER = "openai/whisper-tiny"
MIN_SCORE = 0.25


def pretrained(name, repository, **options):
    import transformers

    return getattr(transformers, name).from_pretrained(repository, **options).eval()


def classifier(module):
    images = photographs(224)
    return Export(warm(module, images), {"image": images}, ["logits"])


def cache_names(prefix, layers, side=""):
    return [f"{prefix}.{layer}.{side}{kind}" for layer in range(layers) for kind in ("key", "value")]


def cache_tensors(cache):
    return [each.contiguous() for layer in cache.layers for each in (layer.keys, layer.values)]


def as_cache(tensors):
    from transformers import DynamicCache

    cache = DynamicCache()
    for layer, pair in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(*pair, layer)
    return cache


def by_name(names, rows):
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


# Images


@recipe(trained=True)
def resnet18():
    import timm

    return Export(
        timm.create_model("resnet18.a1_in1k", pretrained=True), {"image": photographs(224)}, ["logits"]
    )


@recipe()
def efficientnet_b0():
    import timm

    return classifier(timm.create_model("efficientnet_b0"))


@recipe()
def convnext_tiny():
    import timm

    return classifier(timm.create_model("convnext_tiny", depths=[1] * 4))


@recipe()
def shufflenet():
    from torchvision.models import shufflenet_v2_x1_0

    return classifier(shufflenet_v2_x1_0())


@recipe()
def swin_tv():
    from torchvision.models import SwinTransformer

    return classifier(
        SwinTransformer([4, 4], embed_dim=96, depths=[2, 2], num_heads=[3, 6], window_size=[7, 7])
    )


@recipe(trained=True)
def vit_base():
    model = pretrained("ViTForImageClassification", "google/vit-base-patch16-224", num_hidden_layers=2)
    return Export(model, {"pixel_values": photographs(224, 0.5, 0.5)}, ["logits"])


@recipe(trained=True)
def dinov2():
    model = pretrained("Dinov2Model", "facebook/dinov2-small")
    return Export(model, {"pixel_values": photographs(224)}, ["last_hidden_state", "pooler_output"])


@recipe()
def lraspp():
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    images = photographs(256)
    model = warm(lraspp_mobilenet_v3_large(weights_backbone=None), images)
    return Export(model, {"image": images}, ["mask"], lambda model, image: model(image)["out"].argmax(1))


@recipe()
def superres():
    """The compact generator of Real-ESRGAN, with four hidden convolutions."""

    def call(body, image):
        return (body(image) + nn.functional.interpolate(image, scale_factor=4)).clamp(0, 1)

    layers = [
        each for size in (3, 64, 64, 64, 64) for each in (nn.Conv2d(size, 64, 3, padding=1), nn.PReLU(64))
    ]
    body = nn.Sequential(*layers, nn.Conv2d(64, 48, 3, padding=1), nn.PixelShuffle(4))
    return Export(body, {"image": photographs(128, 0.0, 1.0)}, ["upscaled"], call)


@recipe()
def sd_unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(64, 128),
        layers_per_block=1,
        cross_attention_dim=64,
        attention_head_dim=2,
    )
    samples = {
        "sample": noise(1, 4, 32, 32),
        "timestep": list(torch.tensor([[999], [700], [400], [150], [0], [550]])),
        "encoder_hidden_states": noise(1, 77, 64),
    }
    return Export(model, samples, ["noise"], lambda model, *inputs: model(*inputs).sample)


# Detectors


def on_8_bit_grid(model):
    """Rounds each channel's weights to 8 bits, as quantization-aware training does.

    A random net has no margins between its scores, so the rounding of its weights alone would reorder them.
    """
    for layer in (each for each in model.modules() if isinstance(each, nn.Conv2d)):
        step = layer.weight.abs().amax((1, 2, 3), keepdim=True) / 127
        layer.weight.div_(step).round_().mul_(step)
    return model


def give_detections(model, images, heads):
    """Rescales a random detector's last layers, so that a dozen scores of a typical image pass MIN_SCORE."""
    logits = {}
    hooks = [head.register_forward_hook(lambda head, _, y: logits.update({head: y})) for head in heads]
    model(torch.cat(images))
    for hook in hooks:
        hook.remove()
    standard = []
    for head, values in logits.items():
        std, mean = torch.std_mean(values, (0, 2, 3), keepdim=True)
        head.weight /= std.reshape(-1, 1, 1, 1)
        head.bias.sub_(mean.flatten()).div_(std.flatten())
        standard.append(((values - mean) / std).flatten(1))
    twelfth = torch.cat(standard, 1).topk(12).values[:, -1].median()
    for head in heads:
        head.bias += math.log(MIN_SCORE / (1 - MIN_SCORE)) - twelfth


def yolo(*, nms):
    import ultralytics

    ultralytics.settings.update(sync=False)
    detector, images = ultralytics.YOLO("yolo11n.yaml"), photographs(320, 0.0, 1.0)
    model = warm(on_8_bit_grid(like_trained(detector.model)) if nms else detector.model, images)
    if nms:
        give_detections(model, images, [branch[-1] for branch in model.model[-1].cv3])

    def write(path):
        Path(detector.export(format="onnx", imgsz=320, nms=nms, conf=MIN_SCORE, simplify=False)).rename(path)

    return Export(None, {"images": images}, ["output0"], write=write)


@recipe("legacy")
def yolo11n():
    return yolo(nms=False)


@recipe("legacy", min_score=MIN_SCORE)
def yolo11n_nms():
    return yolo(nms=True)


@recipe("legacy", min_score=MIN_SCORE)
def ssdlite():
    """Two classes and the background, since the export repeats NMS for each."""
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3, score_thresh=MIN_SCORE)
    images = photographs(320, 0.0, 1.0)
    heads = [branch[-1] for branch in model.head.classification_head.module_list]
    mirrored = [image.flip(-1) for image in images]  # Its last feature map has one pixel for each image.
    give_detections(warm(on_8_bit_grid(like_trained(model)), images + mirrored), images, heads)
    for head in heads:
        head.weight[::3], head.bias[::3] = 0, 0  # The background.
    names = ["boxes", "scores", "labels"]
    return Export(model, {"image": images}, names, lambda model, x: tuple(map(model(x)[0].get, names)))


@recipe(trained=True)
def detr():
    model = pretrained("DetrForObjectDetection", "facebook/detr-resnet-50")
    return Export(model, {"pixel_values": photographs(256)}, *fields("logits", "pred_boxes"))


# Text


@recipe(trained=True)
def distilbert():
    model = pretrained("DistilBertForSequenceClassification", SENTIMENT)
    return Export(model, sentences(SENTIMENT, 64), ["logits"])


@recipe("legacy", trained=True)
def distilbert_legacy():
    export = distilbert()
    export.options = {"dynamic_axes": {name: {0: "batch", 1: "seq"} for name in export.samples}}
    return export


@recipe(trained=True)
def distilgpt2():
    def call(model, ids, mask):
        return model(ids, attention_mask=mask, use_cache=False).logits

    repository = "distilbert/distilgpt2"
    return Export(pretrained("GPT2LMHeadModel", repository), sentences(repository, 16), ["logits"], call)


@recipe(trained=True)
def t5_enc():
    repository = "google-t5/t5-small"
    samples = sentences(repository, 48, "translate English to German: ")
    return Export(pretrained("T5EncoderModel", repository), samples, ["hidden"])


def decode_step(model_class):
    """One token after 31 cached ones, some of which are padding."""

    def call(model, ids, mask, positions, *past):
        result = model(ids, attention_mask=mask, position_ids=positions, past_key_values=as_cache(past))
        return result.logits, *cache_tensors(result.past_key_values)

    sizes = {"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    model = model_class(model_class.config_class(**sizes, **heads)).eval()
    rows = []
    for padding in range(0, 3 * SAMPLES, 3):
        ids, mask = torch.randint(3, 1000, (1, 32)), (torch.arange(32) >= padding).long()[None]
        past = model(ids[:, :-1], past_key_values=as_cache([])).past_key_values
        rows.append((ids[:, -1:], mask, torch.tensor([[31 - padding]]), *cache_tensors(past)))
    names = ["input_ids", "attention_mask", "position_ids", *cache_names("past_key_values", 2)]
    return Export(model, by_name(names, rows), ["logits", *cache_names("present", 2)], call)


@recipe()
def qwen3():
    from transformers import Qwen3ForCausalLM

    return decode_step(Qwen3ForCausalLM)


@recipe()
def gemma3():
    from transformers import Gemma3ForCausalLM

    return decode_step(Gemma3ForCausalLM)


@recipe()
def clip():
    from transformers import CLIPConfig, CLIPModel

    text = {"num_hidden_layers": 1, "vocab_size": 1000, "bos_token_id": 998, "eos_token_id": 999}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config={"num_hidden_layers": 1}))
    ends, positions = range(8, 8 + SAMPLES), torch.arange(77)[None]
    samples = {
        "input_ids": [torch.randint(2, 990, (1, 77)).masked_fill(positions >= end, 999) for end in ends],
        "pixel_values": photographs(224),
        "attention_mask": [(positions <= end).long() for end in ends],
    }
    return Export(model, samples, *fields("text_embeds", "image_embeds"))


# Sound


def keyword_spotter(recurrent):
    def call(layers, mel):
        states, _ = layers[1](layers[0](mel).relu().transpose(1, 2))
        return layers[2](states[:, -1]).softmax(-1)

    layers = [nn.Conv1d(40, 64, 3, padding=1), recurrent(64, 128, 2, batch_first=True), nn.Linear(128, 12)]
    return Export(nn.ModuleList(layers), {"mel": noise(1, 40, 49)}, ["probs"], call)


@recipe()
def kws_lstm():
    return keyword_spotter(nn.LSTM)


@recipe()
def kws_gru():
    return keyword_spotter(nn.GRU)


@recipe()
def stft_net():
    window, filters = torch.hann_window(400), torch.rand(40, 201) / 50

    def call(layers, wave):
        power = torch.stft(wave, 400, 160, window=window, return_complex=True).abs() ** 2
        return layers(torch.log(filters @ power + 1e-6)).mean(-1)

    layers = nn.Sequential(nn.Conv1d(40, 64, 3), nn.ReLU(), nn.Conv1d(64, 12, 3))
    return Export(layers, {"wave": speech(1)}, ["logits"], call)


@recipe(trained=True)
def wav2vec2():
    waves = [(wave - wave.mean()) / wave.std() for wave in speech(1)]
    return Export(
        pretrained("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h"), {"input_values": waves}, ["logits"]
    )


def whisper_features():
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor.from_pretrained(WHISPER)
    return [
        extract(wave.numpy(), sampling_rate=16000, return_tensors="pt").input_features for wave in speech(4)
    ]


@recipe(trained=True)
def whisper_enc():
    return Export(
        pretrained("WhisperModel", WHISPER).encoder, {"input_features": whisper_features()}, ["hidden"]
    )


@recipe(trained=True)
def whisper_dec():
    """One token after seven cached ones, with the cached keys and values of 1,500 frames."""
    from transformers import EncoderDecoderCache

    def call(model, ids, *past):
        cache = EncoderDecoderCache(as_cache(past[:8]), as_cache(past[8:]))
        result = model(
            encoder_outputs=(torch.zeros(1, 1500, 384),), decoder_input_ids=ids, past_key_values=cache
        )
        return result.logits, *cache_tensors(result.past_key_values.self_attention_cache)

    model, rows = pretrained("WhisperForConditionalGeneration", WHISPER), []
    for features in whisper_features():
        encoded, cache = model.model.encoder(features), None
        ids = torch.tensor([[50258, 50259, 50359, 50363]])  # Transcribe English, without timestamps.
        for _ in range(4):
            result = model(encoder_outputs=encoded, decoder_input_ids=ids, past_key_values=cache)
            ids, cache = result.logits[:, -1:].argmax(-1), result.past_key_values
        rows.append(
            (ids, *cache_tensors(cache.self_attention_cache), *cache_tensors(cache.cross_attention_cache))
        )
    past = [name for side in ("decoder.", "encoder.") for name in cache_names("past_key_values", 4, side)]
    return Export(
        model, by_name(["input_ids", *past], rows), ["logits", *cache_names("present", 4, "decoder.")], call
    )


@recipe("published", trained=True)
def piper():
    """It draws random numbers, and the length of its speech depends on the text. It cannot build."""
    from huggingface_hub import hf_hub_download

    samples = {
        "input": [torch.tensor([[*ids[:63], ids[-1]]]) for ids in phoneme_ids()],
        "input_lengths": [torch.tensor([64])] * SAMPLES,
        "scales": [torch.tensor([0.667, 1, 0.8])] * SAMPLES,
    }
    return Export(None, samples, ["output"], write=lambda path: shutil.copy(hf_hub_download(*VOICE), path))
