"""ResNets (He et al., 2016): cifar, and imagenet_resnet with its variants."""
