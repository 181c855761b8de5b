"""Models of `transformers`, in small configurations, each with the shape of its input."""

# ruff: noqa: C408

import torch
import transformers
from torch import nn

# name: (model class, configuration class, its options, input shape)
FAMILIES = {
    "resnet": ("ResNetForImageClassification", "ResNet",
               dict(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]), (2, 3, 32, 32)),
    "regnet": ("RegNetForImageClassification", "RegNet",
               dict(embedding_size=8, hidden_sizes=[16], depths=[1], groups_width=8), (2, 3, 32, 32)),
    "bit": ("BitForImageClassification", "Bit",
            dict(embedding_size=8, hidden_sizes=[32], depths=[1], num_groups=2), (2, 3, 32, 32)),
    "mobilenet_v2": ("MobileNetV2ForImageClassification", "MobileNetV2",
                     dict(depth_multiplier=0.25, initializer_range=0.3, finegrained_output=False), (2, 3, 64, 64)),
    "efficientnet": ("EfficientNetForImageClassification", "EfficientNet",
                     dict(width_coefficient=1.0, depth_coefficient=1.0, kernel_sizes=[3, 5], in_channels=[32, 16],
                          out_channels=[16, 16], strides=[1, 2], num_block_repeats=[1, 1], expand_ratios=[1, 2],
                          hidden_dim=1280, initializer_range=0.3), (2, 3, 32, 32)),
    "convnext": ("ConvNextForImageClassification", "ConvNext",
                 dict(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=0.5), (2, 3, 32, 32)),
    "poolformer": ("PoolFormerForImageClassification", "PoolFormer",
                   dict(num_encoder_blocks=1, depths=[1], hidden_sizes=[16], patch_sizes=[7], strides=[4], padding=[2]),
                   (2, 3, 32, 32)),
    "segformer": ("SegformerForSemanticSegmentation", "Segformer",
                  dict(num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[8, 16], patch_sizes=[7, 3],
                       strides=[4, 2], num_attention_heads=[1, 2], mlp_ratios=[2, 2], decoder_hidden_size=8),
                  (2, 3, 32, 32)),
    "swin": ("SwinForImageClassification", "Swin",
             dict(image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4), (2, 3, 32, 32)),
    "vit": ("ViTForImageClassification", "ViT",
            dict(image_size=32, patch_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
                 intermediate_size=32), (2, 3, 32, 32)),
    "hifigan": ("SpeechT5HifiGan", "SpeechT5HifiGan",
                dict(model_in_dim=8, upsample_initial_channel=16, upsample_rates=[4], upsample_kernel_sizes=[8],
                     resblock_kernel_sizes=[3, 7], resblock_dilation_sizes=[[1, 3], [1, 3]], initializer_range=0.1),
                (2, 20, 8)),
    "wav2vec2": ("Wav2Vec2Model", "Wav2Vec2",
                 dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32,
                      conv_dim=[8, 8], conv_stride=[5, 2], conv_kernel=[10, 3], num_conv_pos_embeddings=16,
                      num_conv_pos_embedding_groups=2), (2, 400)),
    "conformer": ("Wav2Vec2ConformerModel", "Wav2Vec2Conformer",
                  dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32,
                       conv_dim=[8, 8], conv_stride=[5, 2], conv_kernel=[10, 3], feat_extract_norm="layer",
                       position_embeddings_type=None, conv_depthwise_kernel_size=7), (2, 400)),
    "audio_spectrogram": ("ASTModel", "AST",
                          dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32,
                               max_length=36, num_mel_bins=26), (2, 36, 26)),
}  # fmt: skip
TEXT_FAMILIES = {  # whose input is tokens
    "bert": ("BertForMaskedLM", "Bert",
             dict(vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32,
                  attn_implementation="eager"), (2, 9)),
    "llama": ("LlamaForCausalLM", "Llama",
              dict(vocab_size=20, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2,
                   intermediate_size=48, use_cache=False), (2, 9)),
}  # fmt: skip


class FirstResult(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        y = self.model(x)
        return y if torch.is_tensor(y) else y[0]


def build(name):
    """The model and an input. Its batch norms are in training mode, and its dropout is off."""
    model_class, config_class, options, shape = (FAMILIES | TEXT_FAMILIES)[name]
    torch.manual_seed(0)
    config = getattr(transformers, f"{config_class}Config")(**options)
    model = FirstResult(getattr(transformers, model_class)(config)).eval()
    for module in model.modules():
        module.training = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return model, torch.randint(20, shape) if name in TEXT_FAMILIES else torch.randn(shape)
