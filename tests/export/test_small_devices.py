"""Exports for a Raspberry Pi, a Jetson and a browser, made of the published Nano and run on real photos."""

import json
import queue
import shutil
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import CHROMIUM, ROOT, chromium_command, python, read_json, table
from PIL import Image

import ssd as package
from ssd import load_detector
from ssd.boxes import iou

# Of the operators that the parser of TensorRT 10 lists as supported, those that a detector may need.
TENSORRT_OPERATORS = {
    "Add", "And", "Cast", "Clip", "Concat", "Conv", "Div", "Equal", "Exp", "Expand", "Gather", "GatherElements",
    "GatherND", "Greater", "Less", "LessOrEqual", "Max", "MaxPool", "Min", "Mul", "NonMaxSuppression", "NonZero", "Or",
    "Pad", "Range", "ReduceMax", "ReduceSum", "Reshape", "Resize", "Shape", "Sigmoid", "Slice", "Squeeze", "Sub",
    "TopK", "Transpose", "Unsqueeze", "Where",
}  # fmt: skip
# It gives the example's page a photo as a user would, and posts what the page then shows.
BROWSER_USER = """<iframe src="index.html"></iframe><script>
onload = async () => {
  const page = frames[0].document, files = new DataTransfer(), output = page.querySelector("pre");
  const post = () => fetch("/", { method: "POST", body: output.textContent });
  new MutationObserver(post).observe(output, { childList: true });
  files.items.add(new File([await (await fetch("photo.png")).blob()], "photo.png"));
  page.querySelector("input").files = files.files;
  page.querySelector("input").dispatchEvent(new Event("change"));
};
</script>"""


@pytest.fixture(scope="module")
def exports(nano_file, tmp_path_factory):
    """One folder with both formats."""
    folder = tmp_path_factory.mktemp("exports")
    for name in ("onnx", "ncnn"):
        package.export(checkpoint=nano_file, export_format=name, save=folder)
    return folder


@pytest.fixture(scope="module")
def photos(shared):
    return sorted((shared / "data/coco-sample/val2017").glob("*.jpg"))[:5]


def test_the_onnx_graph_has_only_what_tensorrts_parser_supports(exports):
    graph = onnx.shape_inference.infer_shapes(onnx.load(exports / "model.onnx")).graph
    assert [node for node in graph.node if "images" in node.input] == [graph.node[0]]
    assert graph.node[0].op_type == "Cast" and {node.op_type for node in graph.node} <= TENSORRT_OPERATORS
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    assert {types[node.input[0]] for node in graph.node if node.op_type == "NonZero"} == {onnx.TensorProto.FLOAT}


def test_model_json_describes_every_export_of_its_folder(exports):
    described = read_json(exports / "model.json")
    assert described["file"] == "model.ncnn.param" and described["classes"][:2] == ["person", "bicycle"]
    assert described["other_exports"]["model.onnx"]["nms"]


@pytest.mark.parametrize("file", ["model.ncnn.param", "model.onnx"])
def test_an_export_finds_what_its_checkpoint_finds_at_any_shape(exports, nano_file, photos, file):
    exported, original = load_detector(exports / file), load_detector(nano_file, device="cpu")
    images = [*photos, Image.open(photos[0]).resize((1280, 360))]
    for got, expected in zip(exported(images), original(images)):
        np.testing.assert_allclose(table(got), table(expected), atol=0.1)


@pytest.mark.parametrize("file", ["model.ncnn.param", "model.onnx"])
def test_the_predict_command_runs_an_export_without_torch(exports, photos, file):
    program = "import sys; sys.modules['torch'] = None; from ssd.main import main; sys.exit(main())"
    python("-c", program, "predict", photos[0], "--checkpoint", exports / file, "--save", "out")
    assert read_json("out/detections.json") and len(list(Path("out/pictures").iterdir())) == 1


def test_ncnn_files_that_do_not_belong_together_are_refused(exports):
    shutil.copytree(exports, "copy")
    Path("copy/model.ncnn.bin").write_bytes(Path("copy/model.ncnn.bin").read_bytes()[:-4] + bytes(4))
    with pytest.raises(package.UserError, match="damaged"):
        load_detector("copy/model.ncnn.param")


def test_int8_is_refused_for_nano_before_any_work(ssd, nano_file):
    flags = "--checkpoint", nano_file, "--export-precision", "int8", "--data", "nowhere", "--save", "out"
    assert "fp32 is better" in ssd("export", *flags, status=2) and not Path("out").exists()


def shown_by_the_page():
    """Serve the working folder on 127.0.0.1, and return the text that the example's page shows."""
    posted = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            posted.put(self.rfile.read(int(self.headers["Content-Length"])))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with subprocess.Popen(chromium_command(f"http://127.0.0.1:{server.server_port}/user.html")) as browser:
            try:
                return posted.get(timeout=300).decode()
            finally:
                browser.terminate()
                server.shutdown()


@pytest.mark.slow
@pytest.mark.skipif(not (CHROMIUM and shutil.which("npm")), reason="needs Chromium and npm on the PATH")
def test_the_browser_example_finds_what_python_finds(exports, photos):
    for file in ("index.html", "detector.js", "package.json"):
        shutil.copy(ROOT / "examples/browser" / file, file)
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"], check=True)
    shutil.copytree(exports, "model")
    Path("user.html").write_text(BROWSER_USER)
    detector = load_detector("model/model.onnx", agnostic_nms=False, score_threshold=0.2)
    photo = max(photos, key=lambda path: len(detector(path)))
    Image.open(photo).save("photo.png")

    shown, expected = json.loads(shown_by_the_page()), detector("photo.png")
    # A browser resizes with another filter, which moves the scores a little.
    assert len(shown) >= sum(item.score > 0.4 for item in expected) >= 2
    for item in shown:
        overlaps = iou(np.array(item["box"]), expected.xyxy) * [one.class_name == item["name"] for one in expected]
        assert overlaps.max() > 0.85 and abs(expected[int(overlaps.argmax())].score - item["score"]) < 0.1


def test_the_example_program_takes_an_export_of_any_shape(exports, photos):
    output = python(ROOT / "examples/detect.py", exports / "model.onnx", photos[0], 0.3)
    name, _, *corners = output.splitlines()[0].rsplit(maxsplit=5)
    expected = load_detector(exports / "model.onnx")(photos[0])
    overlaps = iou(np.array(corners, float), expected.xyxy)
    assert overlaps.max() > 0.85 and expected[int(overlaps.argmax())].class_name == name
