"""One line moves the pretrained ResNet-50 onto hotloop's kernels.

It needs torch, transformers, scikit-learn and Pillow, and downloads the model (100 MB).
"""

import time

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_images
from transformers import ResNetForImageClassification

from hotloop.interop.torch import accelerate, report

model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
photos = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
images = (F.interpolate(photos[..., 106:533], 224, mode="bilinear", antialias=True) - mean) / deviation


@torch.inference_mode()
def classify(title: str) -> torch.Tensor:
    times = []
    for _ in range(6):  # the first call compiles
        start = time.perf_counter()
        logits = model(images).logits
        times.append(time.perf_counter() - start)
    print(f"{title}: {min(times) * 1e3:.0f} ms;", [model.config.id2label[i] for i in logits.argmax(1).tolist()])
    return logits


before = classify("PyTorch")
accelerate(model)
after = classify("hotloop")
print(str(report(model)).splitlines()[-1])
print(f"logits differ by at most {(after - before).abs().max():.1e}")
print("the same top five:", torch.equal(after.topk(5).indices, before.topk(5).indices))
