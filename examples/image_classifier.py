"""Trains a ResNet on photos/{train,val}/<class>/*.jpg. It needs `pip install timm`."""

import timm
from torchvision import transforms
from torchvision.datasets import ImageFolder

import algoperf

augment = [transforms.RandomResizedCrop(64), transforms.RandomHorizontalFlip()]
crop = [transforms.Resize(72), transforms.CenterCrop(64)]
train = ImageFolder("photos/train", transforms.Compose([*augment, transforms.ToTensor()]))

workload = algoperf.make_workload(
    name="my_photos",
    model=lambda: timm.create_model("resnet18", num_classes=len(train.classes)),
    train=train,
    validation=ImageFolder("photos/val", transforms.Compose([*crop, transforms.ToTensor()])),
    loss="cross_entropy",
    target_metric_name="accuracy",
)
