# Usage: python detect.py MODEL IMAGE THRESHOLD
import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

model, image, threshold = sys.argv[1:]
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
photo = ImageOps.exif_transpose(Image.open(image)).convert("RGB")

size = resized = np.broadcast_to(metadata["image_size"], 2)  # width and height
if metadata.get("keep_aspect") and metadata["any_shape"]:  # the photo's own shape, with as many pixels
    size = resized = np.rint(np.sqrt(size.prod() / np.prod(photo.size)) * np.array(photo.size)).astype(int)
elif metadata.get("keep_aspect"):  # fitted into the input, and padded
    resized = np.rint((size / photo.size).min() * np.array(photo.size)).astype(int)
pixels = Image.new("RGB", tuple(size), (114, 114, 114))
pixels.paste(photo.resize(tuple(resized), Image.BILINEAR))

boxes, scores, labels = (output[0] for output in session.run(None, {"images": np.array(pixels)[None]}))
boxes *= np.tile(photo.size / resized, 2)  # corners, in the photo's pixels

for box, score, label in zip(boxes, scores, labels):
    if score > float(threshold):
        print(metadata["classes"][label], f"{score:.3f}", *box.round(1))
