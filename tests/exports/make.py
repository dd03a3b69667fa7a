"""Writes the files in this folder: tiny transformers with random weights, as `torch.onnx.export` writes them.

    python tests/exports/make.py

It needs torch, transformers and onnxscript. The tests do not. Only the exporter's notes are removed, since
they hold stack traces and paths.
"""

from pathlib import Path

import onnx
import torch
import transformers as hf

VOCABULARY, TOKENS = 50, 12
LAYER = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
IMAGE = {"pixel_values": torch.zeros(1, 3, 32, 32)}
TEXT = {
    "input_ids": torch.ones(1, TOKENS, dtype=torch.int64),
    "attention_mask": (torch.arange(TOKENS) < 9).long()[None],
}


class Outputs(torch.nn.Module):
    """Calls a model by keyword, and returns the named fields of its result."""

    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *values):
        result = self.model(**dict(zip(self.inputs, values, strict=True)))
        return tuple(result[name] for name in self.outputs)


def export(path, model, inputs, outputs, **options):
    for weight in model.parameters():
        # Transformers start with zero biases and nearly uniform attention, which would hide a wrong mask.
        weight.data += 0.15 * torch.randn_like(weight)
    with torch.no_grad():
        torch.onnx.export(
            Outputs(model, list(inputs), outputs).eval(), tuple(inputs.values()), path,
            input_names=list(inputs), output_names=outputs, external_data=False, verbose=False, **options,
        )  # fmt: skip
    proto = onnx.load(path)
    graph = proto.graph
    for each in (
        proto,
        graph,
        *graph.node,
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.initializer,
    ):
        each.ClearField("metadata_props")
        each.ClearField("doc_string")
    onnx.save(proto, path)


def distilbert():
    config = hf.DistilBertConfig(
        vocab_size=VOCABULARY, dim=16, hidden_dim=32, n_heads=2, n_layers=1, max_position_embeddings=16
    )
    return hf.DistilBertForSequenceClassification(config)


def detr():
    backbone = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    config = hf.DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=4, encoder_layers=1, decoder_layers=1,
        encoder_attention_heads=2, decoder_attention_heads=2, encoder_ffn_dim=16, decoder_ffn_dim=16,
    )  # fmt: skip
    return hf.DetrForObjectDetection(config)


def main(folder):
    torch.manual_seed(0)
    vit = hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, **LAYER))
    dinov2 = hf.Dinov2Model(hf.Dinov2Config(image_size=48, patch_size=8, **LAYER))
    wav2vec2 = hf.Wav2Vec2ForCTC(
        hf.Wav2Vec2Config(
            conv_dim=[8, 8], conv_kernel=[10, 3], conv_stride=[5, 2], num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2, **LAYER,
        )
    )  # fmt: skip
    t5 = hf.T5EncoderModel(
        hf.T5Config(vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    )
    gpt2 = hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_head=2, n_layer=2, n_positions=16, use_cache=False)
    )
    legacy = {"dynamo": False, "dynamic_axes": {name: {0: "batch", 1: "sequence"} for name in TEXT}}
    export(folder / "vit.onnx", vit, IMAGE, ["logits"])
    export(folder / "dinov2.onnx", dinov2, IMAGE, ["last_hidden_state", "pooler_output"])
    export(folder / "detr.onnx", detr(), IMAGE, ["logits", "pred_boxes"])
    export(folder / "wav2vec2.onnx", wav2vec2, {"input_values": torch.zeros(1, 160)}, ["logits"])
    export(folder / "distilbert.onnx", distilbert(), TEXT, ["logits"])
    export(folder / "distilbert_legacy.onnx", distilbert(), TEXT, ["logits"], **legacy)
    export(folder / "t5_encoder.onnx", t5, TEXT, ["last_hidden_state"])
    export(folder / "gpt2.onnx", gpt2, TEXT, ["logits"])


if __name__ == "__main__":
    main(Path(__file__).parent)
