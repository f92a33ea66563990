# Usage: python detect_opencv.py MODEL IMAGE THRESHOLD
import json
import sys
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

model, image, threshold = sys.argv[1], sys.argv[2], float(sys.argv[3])
network = cv2.dnn.readNetFromONNX(model)
metadata = json.loads(Path(model).with_name("model.json").read_bytes())
photo = ImageOps.exif_transpose(Image.open(image)).convert("RGB")

size = resized = np.broadcast_to(metadata["image_size"], 2)  # width and height
if metadata["keep_aspect"]:  # fitted into the input, and padded
    resized = np.rint((size / photo.size).min() * np.array(photo.size)).astype(int)
pixels = Image.new("RGB", tuple(size), (114, 114, 114))
pixels.paste(photo.resize(tuple(resized), Image.BILINEAR))

network.setInput(cv2.dnn.blobFromImage(np.array(pixels)))
boxes, scores = (output[0] for output in network.forward(["boxes", "scores"]))

anchors, labels = np.nonzero(scores > threshold)
boxes, scores = boxes[anchors] * np.tile(photo.size / resized, 2), scores[anchors, labels]
rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
for kept in cv2.dnn.NMSBoxesBatched(rectangles.tolist(), scores.tolist(), labels.tolist(), threshold, 0.5):
    print(labels[kept], f"{scores[kept]:.3f}", *boxes[kept].round(1))
