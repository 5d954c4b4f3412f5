"""Small torch modules as users write them, with seeded weights and data. `--architecture` can name each of them."""

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn


class Mlp(nn.Sequential):
    def __init__(self):
        hidden = [layer for width in (64, 512) for layer in (nn.Linear(width, 512), nn.BatchNorm1d(512), nn.ReLU())]
        super().__init__(*hidden, nn.Dropout(0.1), nn.Linear(512, 10))


def _conv_block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([_conv_block(3, 32), _conv_block(32, 64), _conv_block(64, 128)])
        self.grow = nn.ModuleList([nn.ConvTranspose2d(128, 64, 4, 2, 1), nn.ConvTranspose2d(64, 32, 2, 2)])
        self.up = nn.ModuleList([_conv_block(128, 64), _conv_block(64, 32)])
        self.out = nn.Conv2d(32, 2, 1)

    def forward(self, image):
        skips = [self.down[0](image)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        return self.out(x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(1000, 128)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 2)
        self.classifier = nn.Linear(128, 5)

    def forward(self, tokens, padding):
        return self.classifier(self.encoder(self.embedding(tokens), src_key_padding_mask=padding)[:, 0])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 128, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(256, 64, batch_first=True)
        self.classifier = nn.Linear(64, 5)

    def forward(self, x):
        y, (hidden, _) = self.lstm(x)
        return {"logits": self.classifier(self.gru(y)[0][:, -1]), "hidden": hidden}


MODULES = {"mlp": Mlp, "unet": UNet, "encoder": Encoder, "lstm": Recurrent}


def samples(name, count, seed=0):
    random = np.random.default_rng(seed)
    if name == "encoder":
        padding = np.arange(20) >= random.integers(5, 21, (count, 1))
        return {"tokens": random.integers(1000, size=(count, 20)), "padding": padding}
    argument, shape = {"mlp": ("input", (64,)), "unet": ("image", (3, 32, 32)), "lstm": ("x", (20, 32))}[name]
    return {argument: random.standard_normal((count, *shape), np.float32)}


def seeded(name):
    """The module in eval mode, after a few batches have given its batch norms statistics."""
    torch.manual_seed(0)
    module = MODULES[name]()
    with torch.no_grad():
        for seed in range(3):
            module(**{key: torch.tensor(array) for key, array in samples(name, 16, seed).items()})
    return module.eval()


def save(name, folder):
    """Write the module's weights, and return that file and the module."""
    module = seeded(name)
    save_file(module.state_dict(), file := folder / f"{name}.safetensors")
    return file, module
