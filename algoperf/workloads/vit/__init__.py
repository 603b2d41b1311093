"""The Vision Transformer ViT-S/16 (Beyer et al., 2022): imagenet_vit with its variants."""
