# Usage: python detect.py MODEL IMAGE THRESHOLD
import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

model, image, threshold = sys.argv[1:]
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
_, height, width, _ = session.get_inputs()[0].shape

photo = ImageOps.exif_transpose(Image.open(image)).convert("RGB")
batch = np.array(photo.resize((width, height), Image.BILINEAR))[None]
boxes, scores, labels = (output[0] for output in session.run(None, {"images": batch}))
boxes *= np.tile(np.divide(photo.size, (width, height)), 2)  # corners, in the photo's pixels

for box, score, label in zip(boxes, scores, labels):
    if score > float(threshold):
        print(classes[label], f"{score:.3f}", *box.round(1))
