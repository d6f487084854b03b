"""Save a picture beside its saliency map: how strongly each pixel moves one class's score. Needs Pillow.

python saliency.py                                             (the model from make_models.py)
python saliency.py --model resnet18 --image cat.jpg --imagenet (any classifier of [1, channels, height, width])
"""

import argparse
import os

import numpy as np
from PIL import Image, ImageOps

from opserve import Client, OpserveError


def striped_picture() -> Image.Image:
    """Vertical stripes on the left, and fainter horizontal ones on the right."""
    pixels = np.full((224, 224), 128.0)
    wave = np.sin(np.arange(80) * np.pi / 4)
    pixels[72:152, 16:96] += 120 * wave
    pixels[72:152, 128:208] += 80 * wave[:, None]
    return Image.fromarray(pixels.astype(np.uint8))


def saliency(client: Client, name: str, picture: Image.Image, label: int | None, imagenet: bool) -> Image.Image:
    model = client.model(name)
    description = model.describe()
    (port,), scores_name = description["inputs"], description["outputs"][0]["name"]
    _, channels, height, width = (size if isinstance(size, int) else 224 for size in port["shape"])
    picture = ImageOps.fit(picture.convert("L" if channels == 1 else "RGB"), (width, height))
    pixels = np.atleast_3d(picture) / 255
    if imagenet:
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    image = pixels.transpose(2, 0, 1)[None].astype(port["dtype"])

    scores = model(image, outputs=scores_name)
    label = int(scores.argmax()) if label is None else label
    print(f"Class {label} scores {scores.flat[label]:.4g}.")
    one_hot = np.zeros_like(scores)
    one_hot.flat[label] = 1
    gradient = model.gradient(image, output_grads={scores_name: one_hot}).gradients[port["name"]]

    strength = np.abs(gradient[0]).max(axis=0).astype(float)
    # A few extreme pixels would otherwise leave the rest black.
    brightness = np.minimum(strength / (np.percentile(strength, 99.5) or strength.max() or 1), 1)
    heat = ImageOps.colorize(Image.fromarray((255 * brightness).astype(np.uint8)), "black", "white", mid="orangered")
    return Image.fromarray(np.hstack([np.asarray(picture.convert("RGB")), np.asarray(heat)]))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--model", default="stripes")
parser.add_argument("--image", help="by default, a picture of stripes")
parser.add_argument("--label", type=int, help="the class to explain; by default the one that wins")
parser.add_argument("--imagenet", action="store_true", help="normalise the colours as ImageNet models expect")
parser.add_argument("--save", default="saliency.png")
options = parser.parse_args()

try:
    source = ImageOps.exif_transpose(Image.open(options.image)) if options.image else striped_picture()
    with Client(options.url, api_key=os.environ.get("OPSERVE_API_KEY")) as client:
        saliency(client, options.model, source, options.label, options.imagenet).save(options.save)
except (OpserveError, OSError) as error:
    raise SystemExit(error) from None
print(f"Saved {options.save}.")
