"""Names what photographs show, with a ResNet-18 that was trained on ImageNet."""

import argparse

import numpy as np
import pretrained
from PIL import Image, ImageOps

import fusile as fs
from fusile import nn


def conv(n_in, n_out, size, stride=1):
    return nn.Conv(n_in, n_out, (size, size), stride=stride, padding=size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, n_in, n_out):
        stride = n_out // n_in  # twice the channels, at half the extents
        self.conv1, self.bn1 = conv(n_in, n_out, 3, stride), nn.BatchNorm(n_out)
        self.conv2, self.bn2 = conv(n_out, n_out, 3), nn.BatchNorm(n_out)
        self.downsample = (
            nn.Chain(conv(n_in, n_out, 1, stride), nn.BatchNorm(n_out)) if stride > 1 else nn.Chain()
        )

    def __call__(self, x):
        y = nn.relu(self.bn1(self.conv1(x)))
        return nn.relu(self.downsample(x) + self.bn2(self.conv2(y)))


def stage(n_in, n_out):
    return nn.Chain(Block(n_in, n_out), Block(n_out, n_out))


class ResNet18(nn.Module):
    """Its attributes have the names that timm and torchvision give them."""

    def __init__(self, classes=1000, width=64):
        self.conv1, self.bn1 = conv(3, width, 7, stride=2), nn.BatchNorm(width)
        self.pool = nn.MaxPool((3, 3), stride=2, padding=1)
        self.layer1, self.layer2 = stage(width, width), stage(width, 2 * width)
        self.layer3, self.layer4 = stage(2 * width, 4 * width), stage(4 * width, 8 * width)
        self.fc = nn.Dense(8 * width, classes)

    def __call__(self, images):
        """Logits (batch, classes) for `images` (batch, 3, height, width)."""
        x = self.pool(nn.relu(self.bn1(self.conv1(images))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def load(folder):
    config = pretrained.config(folder)

    def model():
        return ResNet18(config["num_classes"], config["num_features"] // 8)

    return nn.inference_mode(nn.load(folder / "model.safetensors", model, layout="pytorch"))


def prepared(path, settings):
    """The middle of a photograph as (3, height, width), scaled as in training."""
    _, height, width = settings["input_size"]
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    middle = ImageOps.fit(upright, (width, height), Image.Resampling.BICUBIC, (1 - settings["crop_pct"]) / 2)
    return np.float32((np.asarray(middle) / 255 - settings["mean"]) / settings["std"]).transpose(2, 0, 1)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", nargs="+")
    parser.add_argument(
        "--model", default="timm/resnet18.a1_in1k", help="a name on Hugging Face, or a folder"
    )
    parser.add_argument(
        "--labels", default="microsoft/resnet-50", help="a model whose configuration names the classes"
    )
    args = parser.parse_args(argv)

    folder = pretrained.locate(args.model)
    labels = pretrained.config(pretrained.locate(args.labels, ["config.json"]))["id2label"]
    settings = pretrained.config(folder)["pretrained_cfg"]
    images = np.stack([prepared(path, settings) for path in args.photographs])
    for path, chances in zip(args.photographs, fs.to_numpy(nn.softmax(load(folder)(images))), strict=True):
        print(f"{path}:", "; ".join(f"{labels[str(n)]} {chances[n]:.0%}" for n in np.argsort(-chances)[:3]))


if __name__ == "__main__":
    main()
