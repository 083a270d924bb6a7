"""Two small models of spoken and written digits, and their training: one fuses tokens, the other fuses logits."""

import numpy as np
import torch
from timm.models.vision_transformer import Block
from torch import nn
from torch.nn import functional

from edge_tta.methods import qmf_training

WIDTH, MEAN, STD = 48, (0.13,), (0.31,)


def spectrogram(audio):
    """int16 clips of 8,000 samples, as 32 bands by 32 steps."""
    frames = np.lib.stride_tricks.sliding_window_view(audio / 32768, 256, axis=1)[:, ::248]
    power = np.abs(np.fft.rfft(frames * np.hanning(256))[..., :128]) ** 2
    bands = np.log(power.reshape(len(audio), 32, 32, 4).mean(axis=3) + 1e-4)
    return ((bands + 7) / 3).astype(np.float32)[:, None]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, 16, 5, 2, 2), nn.GELU(), nn.Conv2d(16, 32, 3, 2, 1), nn.GELU(), nn.Conv2d(32, WIDTH, 3, 2, 1)
        )
        self.stem_norm = nn.LayerNorm(WIDTH)
        self.position = nn.Parameter(0.2 * torch.randn(16, WIDTH))
        self.blocks = nn.Sequential(*(Block(WIDTH, 3, 2, qkv_bias=True) for _ in range(2)))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(self.blocks(self.stem_norm(self.stem(x).flatten(2).transpose(1, 2)) + self.position))


class TokenFusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.image_encoder, self.audio_encoder = Encoder(), Encoder()
        self.fusion, self.norm, self.head = Block(WIDTH, 3, 2, qkv_bias=True), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 10)

    def forward(self, image, audio):
        image, audio = self.image_encoder(image), self.audio_encoder(audio)
        logits = self.head(self.norm(self.fusion(torch.cat([image, audio], dim=1))).mean(dim=1))
        return {"logits": logits, "image_features": image, "audio_features": audio}


class LateFusion(nn.Module):
    """Its own `logits` are the fixed-weight fusion."""

    def __init__(self):
        super().__init__()
        self.image_encoder, self.audio_encoder = Encoder(), Encoder()
        self.image_head, self.audio_head = nn.Linear(WIDTH, 10), nn.Linear(WIDTH, 10)

    def forward(self, image, audio):
        image = self.image_head(self.image_encoder(image).mean(dim=1))
        audio = self.audio_head(self.audio_encoder(audio).mean(dim=1))
        return {"logits": (image + audio) / 2, "image_logits": image, "audio_logits": audio}


def trained(kind, images, audio, labels, epochs=25):
    """`kind` is tokens, late (each head and their mean get a cross-entropy) or qmf."""
    torch.manual_seed(0)
    net = TokenFusion() if kind == "tokens" else LateFusion()
    images = (torch.tensor(images)[:, None] / 255 - MEAN[0]) / STD[0]
    audio, labels = torch.tensor(spectrogram(audio)), torch.tensor(labels)
    optimiser = torch.optim.AdamW(net.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=epochs * -(-len(labels) // 64))
    qmf_loss = qmf_training.QmfLoss(len(labels), 2)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(64):
            shift = torch.randint(-2, 3, (2,)).tolist()
            outputs = net(images[batch].roll(shift, (2, 3)), audio[batch])
            if kind == "qmf":
                loss = qmf_loss([outputs["image_logits"], outputs["audio_logits"]], labels[batch], batch)
            else:
                loss = sum(functional.cross_entropy(outputs[key], labels[batch]) for key in outputs if "logits" in key)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
    return net.eval()
