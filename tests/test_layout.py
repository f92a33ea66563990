"""Imports point down, as docs/development.md says."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from pathlib import Path

from helpers import ROOT, python

import ssd
from ssd.cli import build_parser


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports(folder, walk=ast.walk):
    """For each module, all that it imports, also inside functions."""
    modules = {module_name(path): path for path in (ROOT / folder).rglob("*.py")}
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                targets = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[name] |= {target if target in modules else node.module for target in targets}
    return graph


def test_the_inner_packages_know_nothing_of_the_commands():
    leaves = {path.stem for path in (ROOT / "ssd").glob("*.py")} - {"api", "cli", "launch", "main"}
    for module, targets in imports("ssd").items():
        assert not {target.split(".")[0] for target in targets} & {"nvidia", "benchmarks"}, module
        package = [*module.split("."), ""][1]
        used = {target.split(".")[1] for target in targets if target.startswith("ssd.")}
        if package in {"model", "optim", "settings"} | leaves:
            assert used <= leaves | {package}, module
        if package in ("data", "predict", "runtime", "storage") and not module.endswith("command"):
            assert not used & {"train", "benchmark", "export", "report"}, module


def test_only_the_settings_package_changes_settings_or_knows_a_recipe_by_name():
    for path in (ROOT / "ssd").rglob("*.py"):
        assert not re.search(r"\.recipe (==|!=|in \()", path.read_text()), path
        assert path.parent.name == "settings" or not re.search(r"\.(with_defaults|model_copy)\(", path.read_text()), (
            path
        )


def test_no_imports_form_a_cycle():
    graph = imports("ssd") | imports("dali_pipelines")
    del graph["ssd"]  # it names the public interface, and imports it only when that is used
    assert len(list(TopologicalSorter(graph).static_order())) > len(graph)


def test_a_model_in_use_needs_only_numpy_and_pillow():
    """Follows the imports at the top of each module. Those inside functions are for extras."""
    needed, reached = set(), ["ssd.api"]
    graph = imports("ssd", walk=ast.iter_child_nodes)
    for module in reached:
        reached += [target for target in graph[module] if target in graph and target not in reached]
        needed |= {target.split(".")[0] for target in graph[module]}
    assert needed - sys.stdlib_module_names == {"ssd", "numpy", "PIL"}


def test_every_folder_of_tests_mirrors_one_of_the_source():
    for folder in {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}:
        assert (
            str(folder) in ("release", "benchmarks", "dali_pipelines", "simulated_gpu")
            or (ROOT / "ssd" / folder).is_dir()
        )


def test_a_test_that_skips_although_the_shared_folder_is_there_fails():
    Path("test_it.py").write_text("import pytest\ndef test_it(shared):\n    pytest.skip('a file is missing')\n")
    env = {"CI": "1", "SSD_SHARED": str(Path.cwd()), "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    assert "skipped although" in python("-m", "pytest", "-p", "conftest", "test_it.py", env=env, status=1)


def test_the_public_names():
    functions = ["check_data", "compare", "evaluate", "export", "load_detector", "predict", "train"]
    assert ssd.__all__ == ["Callback", "Detection", "Detections", "Detector", "Event", "UserError", *functions]
    assert all(getattr(ssd, name).__name__ == name for name in ssd.__all__)


def sections_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_docs_name_only_flags_and_files_that_exist():
    scripts = "".join(path.read_text() for path in (ROOT / "benchmarks").glob("*.py"))
    others = {"--nproc-per-node", "--nnodes", "--node-rank", "--master-addr", "--max-restarts", "--nodes"}
    others |= {"--pty", "--out-type"}  # of srun, and of Label Studio's converter
    others |= {"--onnx", "--shapes", "--saveEngine"}  # of trtexec
    others |= {"--no-deps", "--app", "--data-binary"}  # of pip, Flask and curl
    known = set(build_parser()._option_string_actions) | others | set(re.findall(r'"(--[a-z-]+)"', scripts))
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        text = page.read_text()
        assert set(re.findall(r"(?<![\w-])--[a-z][\w-]+", text)) <= known, page
        for name, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / name if name else page
            assert target.exists() and (not section or section in sections_of(target)), (page, name, section)
        for path in re.findall(r"`((?:ssd|tests|benchmarks|scripts)/[a-z_0-9/.]*)`", text):
            assert (ROOT / path).exists(), (page, path)
