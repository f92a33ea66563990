// Runs a model.onnx with its model.json in a browser. The graph holds the normalisation, box decoding and NMS.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

const PADDING = "rgb(114, 114, 114)";
const SIDE_MULTIPLE = 32;
const MAX_PIXEL_RATIO = 2.5;
const USUAL_THRESHOLD = 0.3;

// Return the width and height to which the model wants an image resized.
function resizedSize(model, width, height) {
  const [modelWidth, modelHeight] = sizeOf(model);
  if (!model.keep_aspect) return [modelWidth, modelHeight];
  let scale = Math.min(modelWidth / width, modelHeight / height);
  if (model.any_shape) {
    const pixels = modelWidth * modelHeight;
    const aspect = model.trained_aspect ?? 1;
    const shorterSide = Math.min(Math.sqrt(pixels / Math.max(aspect, 1 / aspect)), modelWidth, modelHeight);
    const byArea = Math.sqrt(pixels / (width * height));
    scale = Math.min(Math.max(shorterSide / Math.min(width, height), byArea), byArea * Math.sqrt(MAX_PIXEL_RATIO));
    const longerSide = Math.max(width, height);
    scale = (SIDE_MULTIPLE * Math.max(Math.round((scale * longerSide) / SIDE_MULTIPLE), 1)) / longerSide;
  }
  return [Math.max(Math.round(width * scale), 1), Math.max(Math.round(height * scale), 1)];
}

function sizeOf(model) {
  return Array.isArray(model.image_size) ? model.image_size : [model.image_size, model.image_size];
}

// Return the input tensor, uint8 RGB (1, height, width, 3). A model of a fixed shape gets padding.
function toTensor(model, image, resized) {
  const [width, height] = model.keep_aspect && model.any_shape ? resized : sizeOf(model);
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.fillStyle = PADDING;
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(image, 0, 0, ...resized);
  const rgba = context.getImageData(0, 0, width, height).data;
  const rgb = rgba.filter((_, index) => index % 4 !== 3);
  return new ort.Tensor("uint8", new Uint8Array(rgb.buffer), [1, height, width, 3]);
}

// Load an export from a folder's URL. The result takes an ImageBitmap, and gives its detections, best first.
// Each has a name, a score, and a box as [x1, y1, x2, y2] in the image's pixels.
export async function loadDetector(folder) {
  const described = await (await fetch(`${folder}/model.json`)).json();
  const model = described.other_exports?.["model.onnx"] ?? described;
  if (model.format !== "onnx" || !model.nms) throw new Error("This needs an export in the default ONNX format.");
  const session = await ort.InferenceSession.create(`${folder}/model.onnx`);
  const keptThresholds = new Map(model.kept_thresholds);
  const threshold = model.F1 ? model.F1_threshold : USUAL_THRESHOLD;

  return async function detect(image) {
    const resized = resizedSize(model, image.width, image.height);
    const { boxes, scores, labels } = await session.run({ images: toTensor(model, image, resized) });
    const sides = [image.width, image.height];
    const detections = [];
    for (let slot = 0; slot < scores.data.length && labels.data[slot] >= 0; slot++) {
      const name = model.classes[labels.data[slot]];
      const score = scores.data[slot];
      const corners = boxes.data.subarray(4 * slot, 4 * slot + 4);
      const box = Array.from(corners, (value, index) => Math.min(value / resized[index % 2], 1) * sides[index % 2]);
      if (score >= (keptThresholds.get(name) ?? threshold)) detections.push({ name, score, box });
    }
    return detections;
  };
}
