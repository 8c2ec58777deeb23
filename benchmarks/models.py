"""`opcheck.check_model` on pretrained ResNet-18 and DistilGPT-2, sound and with a planted fault.

python -m benchmarks.models [--model NAME]

It needs the package transformers, and downloads the weights from Hugging Face.
"""

import argparse
from collections import OrderedDict
from itertools import pairwise
from time import perf_counter

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import opcheck

TEXT = "A harness is worth what it catches, and a green run that checked nothing is worth nothing."


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = (
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential(*shortcut if stride > 1 else ())

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return F.relu(y, inplace=True)


def resnet18_layers():
    """Named as in the published weights."""
    widths = enumerate(pairwise([64, 64, 128, 256, 512]), start=1)
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        act1=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
        **{f"layer{n}": nn.Sequential(Residual(a, b), Residual(b, b)) for n, (a, b) in widths},
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(512, 1000),
    )
    return nn.Sequential(layers)


def resnet18():
    from huggingface_hub import hf_hub_download

    model = resnet18_layers()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    # Smooth, as a photograph is.
    images = F.interpolate(torch.randn(2, 3, 28, 28), size=224, mode="bicubic")
    return model, (images,), {}, {"conv2d": _conv2d_short_of_channels}


def _conv2d_short_of_channels(input, weight, *args, **kwargs):
    """It leaves out the last input channel where there are 256 or more."""
    kept = input.shape[1] - (input.shape[1] >= 256)
    return F.conv2d(input[:, :kept], weight[:, :kept], *args, **kwargs)


def distilgpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    ids = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(name).train()
    return (
        model,
        (ids,),
        {"labels": ids, "skip": "dropout"},
        {"layer_norm": _layer_norm_with_other_eps},
    )


def _layer_norm_with_other_eps(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    return F.layer_norm(input, normalized_shape, weight, bias, 1e-6)


MODELS = {"resnet18": resnet18, "distilgpt2": distilgpt2}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS)
    for name in parser.parse_args().model or MODELS:
        torch.manual_seed(0)
        model, inputs, keywords, faulty = MODELS[name]()
        for label, kernels in (("PyTorch's kernels", {}), ("a planted fault", faulty)):
            began = perf_counter()
            try:
                text = str(opcheck.check_model(model, *inputs, kernels=kernels, **keywords))
            except opcheck.CheckFailed as failure:
                text = str(failure)
            print(f"{name}, {label}, {perf_counter() - began:.0f} s:\n{text}\n", flush=True)


if __name__ == "__main__":
    main()
