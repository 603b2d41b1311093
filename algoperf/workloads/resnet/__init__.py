"""Defines `imagenet_resnet` and its variants, `cifar` and `fashion_mnist_resnet`.

The models are ResNets (He et al., 2016): ResNet-50 for ImageNet, ResNet-18 for CIFAR-10 and
ResNet-8 for Fashion-MNIST. The target metric is the accuracy.
"""
