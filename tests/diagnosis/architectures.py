"""Tiny, randomly initialised builds of real architectures. Each gives a model, a loss function and a batch maker."""

import copy

import torch
import torch.nn.functional as F

VOCABULARY = 64
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
DECODER = TEXT | SMALL | {"num_key_value_heads": 1}
SEQ2SEQ = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
PATCHES = SMALL | {"image_size": 32, "patch_size": 8}


def own_loss(model, batch):
    return model(**batch).loss


def tokens():
    ids, mask = torch.randint(3, VOCABULARY, (4, 24)), torch.ones(4, 24, dtype=torch.long)
    mask[0, 16:] = 0
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def sentences():
    return tokens() | {"labels": torch.randint(2, (4,))}


def pictures():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(2, (4,))}


def scenes():
    def objects():
        boxes = torch.cat([0.3 + 0.4 * torch.rand(2, 2), 0.1 + 0.3 * torch.rand(2, 2)], 1)
        return {"class_labels": torch.randint(2, (2,)), "boxes": boxes}

    return {"pixel_values": torch.randn(2, 3, 64, 64), "labels": [objects(), objects()]}


def speech():
    return {"input_features": torch.randn(2, 8, 40), "labels": torch.randint(3, VOCABULARY, (2, 8))}


def waves():
    return {"input_values": torch.randn(2, 800), "labels": torch.randint(3, VOCABULARY, (2, 4))}


def captions():
    text = tokens()
    return {"input_ids": text["input_ids"], "pixel_values": pictures()["pixel_values"], "return_loss": True}


def masks():
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(2, (2, 32, 32))}


RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 32], "depths": [2, 2, 2]}
DETR_BACKBONE = {"model_type": "resnet", "out_features": ["stage3"], **RESNET}
TRANSFORMERS = {
    "gpt2": ("CausalLM", tokens, TEXT | {"n_embd": 32, "n_layer": 2, "n_head": 2}),
    "llama": ("CausalLM", tokens, DECODER),
    "qwen3": ("CausalLM", tokens, DECODER | {"head_dim": 16}),
    "gemma2": ("CausalLM", tokens, DECODER | {"head_dim": 16}),
    "gpt_neox": ("CausalLM", tokens, TEXT | SMALL),
    "gptj": ("CausalLM", tokens, TEXT | {"n_embd": 32, "n_layer": 2, "n_head": 2, "rotary_dim": 8}),
    "bloom": ("CausalLM", tokens, TEXT | {"hidden_size": 32, "n_layer": 2, "n_head": 2}),
    "opt": ("CausalLM", tokens, TEXT | SMALL | {"ffn_dim": 64, "word_embed_proj_dim": 32}),
    "mixtral": ("CausalLM", tokens, DECODER | {"num_local_experts": 8, "output_router_logits": True}),
    "mamba": ("CausalLM", tokens, TEXT | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
    "rwkv": ("CausalLM", tokens, TEXT | {"hidden_size": 16, "num_hidden_layers": 2, "context_length": 24}),
    "bert": ("MaskedLM", tokens, TEXT | SMALL),
    "albert": ("SequenceClassification", sentences, TEXT | SMALL | {"embedding_size": 16}),
    "deberta-v2": (
        "SequenceClassification",
        sentences,
        TEXT | SMALL | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 32},
    ),
    "modernbert": ("MaskedLM", tokens, TEXT | SMALL | {"cls_token_id": 1, "sep_token_id": 2}),
    "xlnet": ("SequenceClassification", sentences, TEXT | {"d_model": 32, "n_layer": 2, "n_head": 2, "d_inner": 64}),
    "t5": (
        "Seq2SeqLM",
        tokens,
        TEXT | {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
    ),
    "bart": ("Seq2SeqLM", tokens, TEXT | SEQ2SEQ),
    "switch_transformers": (
        "Seq2SeqLM",
        tokens,
        TEXT
        | {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 2}
        | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "decoder_start_token_id": 0},
    ),
    "vit": ("ImageClassification", pictures, PATCHES),
    "dinov2": ("ImageClassification", pictures, PATCHES | {"layerscale_value": 1e-5}),
    "swinv2": (
        "ImageClassification",
        pictures,
        {"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    ),
    "resnet": ("ImageClassification", pictures, RESNET),
    "convnextv2": ("ImageClassification", pictures, {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 2]}),
    "mobilenet_v2": ("ImageClassification", pictures, {"depth_multiplier": 0.25, "output_stride": 8}),
    "segformer": (
        "SemanticSegmentation",
        masks,
        # With 8 channels, oneDNN's bf16 kernel gets the 8x8 convolution wrong on some CPUs, and an audit says so.
        {"depths": [1] * 4, "hidden_sizes": [32] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8},
    ),
    "detr": ("ObjectDetection", scenes, SEQ2SEQ | {"num_queries": 8, "backbone_config": DETR_BACKBONE}),
    "yolos": ("ObjectDetection", scenes, SMALL | {"image_size": [64, 64], "num_detection_tokens": 8}),
    "clip": ("", captions, {"text_config": TEXT | SMALL, "vision_config": PATCHES, "projection_dim": 16}),
    "whisper": (
        "SpeechSeq2Seq",
        speech,
        TEXT | SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 20, "decoder_start_token_id": 1},
    ),
    "wav2vec2": (
        "CTC",
        waves,
        TEXT
        | SMALL
        | {"conv_dim": [16, 16], "conv_stride": [5, 4], "conv_kernel": [10, 8], "num_conv_pos_embeddings": 8}
        | {"num_conv_pos_embedding_groups": 2, "mask_time_length": 2},
    ),
}


def from_transformers(name):
    import transformers

    task, batch, settings = TRANSFORMERS[name]
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(settings))
    return getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel").from_config(config), own_loss, batch


def noised(**others):
    return lambda: (torch.randn(4, 4, 8, 8), torch.randint(1000, (4,)), {k: make() for k, make in others.items()})


def denoising(model, batch):
    return F.mse_loss(model(batch[0], timestep=batch[1], **batch[2]).sample.float(), batch[0].flip(0))


def reconstructing(model, batch):
    return F.mse_loss(model(batch[0]).sample.float(), batch[0])


def quantising(model, batch):
    output = model(batch[0])
    return F.mse_loss(output.sample.float(), batch[0]) + output.commit_loss


BLOCKS = {"in_channels": 4, "out_channels": 4, "block_out_channels": (8, 16), "norm_num_groups": 4}
BLOCKS |= {"layers_per_block": 1}
CODEC = BLOCKS | {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
DIFFUSERS = {
    "UNet2DModel": (
        denoising,
        noised(),
        BLOCKS
        | {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]},
    ),
    "UNet2DConditionModel": (
        denoising,
        noised(encoder_hidden_states=lambda: torch.randn(4, 5, 16)),
        BLOCKS
        | {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "cross_attention_dim": 16}
        | {"up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"], "attention_head_dim": 2},
    ),
    "DiTTransformer2DModel": (
        denoising,
        noised(class_labels=lambda: torch.randint(10, (4,))),
        {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8},
    ),
    "AutoencoderKL": (reconstructing, noised(), CODEC),
    "VQModel": (quantising, noised(), CODEC | {"num_vq_embeddings": 16}),
}


def from_diffusers(name):
    import diffusers

    loss_fn, batch, settings = DIFFUSERS[name]
    return getattr(diffusers, name)(**settings), loss_fn, batch


PEFT = {
    "lora": ("llama", "LoraConfig", {"r": 2}),
    "lora on bf16 weights": ("llama", "LoraConfig", {"r": 2, "target_modules": "all-linear"}),
    "dora": ("llama", "LoraConfig", {"r": 2, "use_dora": True}),
    "ia3": ("t5", "IA3Config", {}),
    "prompt tuning": ("gpt2", "PromptTuningConfig", {"num_virtual_tokens": 4, "task_type": "CAUSAL_LM"}),
}


def from_peft(name):
    import peft

    base, method, settings = PEFT[name]
    model, loss_fn, batch = from_transformers(base)
    model = model.bfloat16() if "bf16" in name else model
    return peft.get_peft_model(model, getattr(peft, method)(**settings)), loss_fn, batch


BUILDERS = (
    dict.fromkeys(TRANSFORMERS, from_transformers)
    | dict.fromkeys(DIFFUSERS, from_diffusers)
    | dict.fromkeys(PEFT, from_peft)
)
