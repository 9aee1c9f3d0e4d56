"""A pretrained ResNet-18 and GPT-2, scripted here, against the same weights in PyTorch."""

import sys
from functools import partial

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch.nn import functional

import dragonlite as dg
from dragonlite import nn, ops

TOLERANCE = 1e-4
GPT_NAMES = {
    "ln_1": "norm1",
    "ln_2": "norm2",
    "attn.c_attn.": "self_attn.in_proj_",
    "attn.c_proj": "self_attn.out_proj",
    "mlp.c_fc": "linear1",
    "mlp.c_proj": "linear2",
}


class Residual(nn.Model):
    def __init__(self, inputs, outputs):
        stride = outputs // inputs
        self.conv1, self.bn1 = (
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm(outputs),
        )
        self.conv2, self.bn2 = (
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm(outputs),
        )
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend(
                [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm(outputs)]
            )

    def build(self, x):
        return ops.relu(
            self.bn2(self.conv2(ops.relu(self.bn1(self.conv1(x))))) + self.downsample(x)
        )


class ResNet18(nn.Model):
    def __init__(self):
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Residual(max(width // 2, 64), width), Residual(width, width))
            for width in (64, 128, 256, 512)
        )
        self.pool, self.fc = nn.MaxPool(3, 2, 1), nn.Linear(512, 1000)

    def build(self, x):
        x = self.pool(ops.relu(self.bn1(self.conv1(x))))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def torch_resnet(w, x):
    def normalised(x, conv, norm, stride=1):
        filters = w[f"{conv}.weight"]
        x = functional.conv2d(x, filters, None, stride, filters.shape[-1] // 2)
        keys = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(x, *(w[f"{norm}.{key}"] for key in keys))

    x = functional.max_pool2d(normalised(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in (f"layer{layer}.{block}." for layer in (1, 2, 3, 4) for block in (0, 1)):
        shrinks = f"{at}downsample.0.weight" in w
        y = normalised(x, f"{at}conv1", f"{at}bn1", 1 + shrinks).relu()
        x = normalised(x, f"{at}downsample.0", f"{at}downsample.1", 2) if shrinks else x
        x = (normalised(y, f"{at}conv2", f"{at}bn2") + x).relu()
    return functional.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])


def resnet():
    path, model = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), ResNet18()
    model.load_weights(path)
    x, images = dg.Tensor("x"), torch.randn(2, 3, 224, 224)
    return dg.function(x, model(x), phase="TEST")(images), torch_resnet(
        safetensors.torch.load_file(path), images
    )


class GPT2(nn.Model):
    def __init__(self):
        self.wte, self.wpe, self.ln_f = (
            nn.Embedding(50257, 768),
            nn.Embedding(1024, 768),
            nn.LayerNorm(768),
        )
        gelu = partial(ops.gelu, approximate="tanh")
        self.h = [nn.TransformerBlock(768, 12, activation=gelu) for _ in range(6)]

    def build(self, tokens, cache):
        x = self.wte(tokens) + self.wpe(cache.positions(tokens))
        for block in self.h:
            x = block(x, causal=True, cache=cache)
        return self.ln_f(x) @ self.wte.weight.T


def gpt():
    name, model, state = "distilbert/distilgpt2", GPT2(), {}
    for key, value in safetensors.numpy.load_file(
        hf_hub_download(name, "model.safetensors")
    ).items():
        value = value.T if ".c_" in key else value
        for old, new in GPT_NAMES.items():
            key = key.replace(old, new)
        if not key.endswith(".attn.bias"):  # the causal mask
            state[key.removeprefix("transformer.")] = value
    model.load_state_dict(state)
    text = transformers.AutoTokenizer.from_pretrained(name)(
        "The rays of light are refracted", return_tensors="pt"
    ).input_ids
    tokens = dg.Tensor("tokens", (1, None), "int64")
    read = dg.function(tokens, model(tokens, nn.KeyValueCache(16)), phase="TEST")
    ours = np.concatenate([read(text[:, :-2]), read(text[:, -2:-1]), read(text[:, -1:])], 1)
    return ours, transformers.AutoModelForCausalLM.from_pretrained(name)(text).logits.detach()


def main():
    torch.manual_seed(0)
    errors = []
    for check in resnet, gpt:
        ours, theirs = map(np.asarray, check())
        errors.append(abs(ours - theirs).max() / abs(theirs).max())
        print(f"{check.__name__}: the scores differ by {errors[-1]:.1e} of the largest")
    return int(not all(error < TOLERANCE for error in errors))


if __name__ == "__main__":
    sys.exit(main())
