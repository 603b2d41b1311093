"""Defines `imagenet_vit` and its variants, and `fashion_mnist_vit`.

The model is a Vision Transformer: ViT-S/16 (Beyer et al., 2022) for ImageNet, and a small one for
Fashion-MNIST. The target metric is the accuracy.
"""
