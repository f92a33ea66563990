# Usage: python detect_opencv.py MODEL IMAGE THRESHOLD WIDTH HEIGHT
import sys

import cv2
import numpy as np
from PIL import Image, ImageOps

model, image, threshold = sys.argv[1], sys.argv[2], float(sys.argv[3])
size = int(sys.argv[4]), int(sys.argv[5])
network = cv2.dnn.readNetFromONNX(model)

photo = ImageOps.exif_transpose(Image.open(image)).convert("RGB")
network.setInput(cv2.dnn.blobFromImage(np.array(photo.resize(size, Image.BILINEAR))))
boxes, scores = (output[0] for output in network.forward(["boxes", "scores"]))

anchors, labels = np.nonzero(scores > threshold)
boxes, scores = boxes[anchors] * np.tile(np.divide(photo.size, size), 2), scores[anchors, labels]
rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
for kept in cv2.dnn.NMSBoxesBatched(rectangles.tolist(), scores.tolist(), labels.tolist(), threshold, 0.5):
    print(labels[kept], f"{scores[kept]:.3f}", *boxes[kept].round(1))
