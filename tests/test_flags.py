"""Every flag of sample.py, metrics.py and viewer.py at its extremes: a result, or a refusal that names it."""

import argparse
import shutil

import pytest
from helpers import get_refusal_message, run_command, write_room_directory

import metrics
import sample
import viewer

HUGE = "9" * 30
VALID_VALUES = {  # among 0 and -1
    "--seed": (0, -1),
    **dict.fromkeys(["--inputs", "--look-at", "--fade", "--context-level", "--port"], (0,)),
}


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_room_directory(tmp_path_factory.mktemp("flags") / "scene", views=3, side=16)


@pytest.fixture(params=[sample, metrics, viewer], ids=lambda module: module.__name__)
def command(request, scene, tmp_path, monkeypatch):
    """The module, and arguments that make it fast. The viewer stops where it would start to serve."""
    monkeypatch.chdir(tmp_path)
    if request.param is viewer:
        pytest.importorskip("viser")
        monkeypatch.setattr(viewer, "run_server", lambda *_: None)
    args = {
        sample: ["--scene", scene, "--frames", 1],
        metrics: ["--scenes", scene, "--split", 2, "--metrics", "psnr", "--no-baselines"],
        viewer: ["--scene", scene],
    }
    return request.param, [*args[request.param], "--size", 16]


def list_typed_options(module, monkeypatch):
    """Those that take a value of a type."""
    actions = []
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(argparse.ArgumentParser, "print_help", lambda parser: actions.extend(parser._actions))
        module.parse_args(["--help"])
    return [action for action in actions if action.type]


def assert_refusal_names(message, *names):
    assert message.startswith("error: ") and message.count("\n") <= 1, message
    assert any(name in message for name in names), message


def test_numeric_flags(command, monkeypatch):
    module, args = command
    numeric = [action for action in list_typed_options(module, monkeypatch) if action.type.__name__ != "Path"]
    assert len(numeric) > 10
    for action in numeric:
        flag = action.option_strings[0]
        count = 2 if action.nargs == 2 else 1
        for value in (0, -1, HUGE, "nan", "inf"):
            if value in VALID_VALUES.get(flag, ()):
                run_command(module, *args, flag, *[value] * count)
            else:
                assert_refusal_names(get_refusal_message(module, *args, flag, *[value] * count), flag)


def test_path_flags(command, tmp_path, monkeypatch):
    module, args = command
    (tmp_path / "directory.json").mkdir()
    (tmp_path / "user_data").write_text("the user's")
    actions = list_typed_options(module, monkeypatch)
    flags = [action.option_strings[0] for action in actions if action.type.__name__ == "Path"]
    for flag in [*flags, "--checkpoint", *["--path"] * (module is sample)]:
        other_args = args[:2] + args[4:] if flag == "--index" else args  # it replaces --split
        for path in ("user_data", "user_data/below.json", "directory.json", "absent/" + "x" * 300):
            try:
                run_command(module, *other_args, flag, path)
            except SystemExit as stop:
                assert_refusal_names(stop.code, flag, f"{path.partition('/')[0]}:", path)
            else:
                assert flag == "--out", (flag, path)
    assert (tmp_path / "user_data").read_text() == "the user's"


@pytest.mark.parametrize(
    "flags",
    [
        "--split 2 --frames 3",
        "--split 2 --inputs 0",
        "--split 2 --zoom 2",
        "--yaw 5 --frames 3",
        "--yaw 5 --fps 10",
        "--yaw 5 --path orbit",
        "--path SCENE --radius 2",
        "--path through --radius 2",
        "--path pan --look-at 1 1",
        "--overwrite",
        "--fov 60",
        "--frames-root .",
        "--depth depth.png",
        "--scene PHOTO --clip a",
        "--scene PHOTO --trust-poses",
        "--scene BARE --clip a",
        "--scene BARE --trust-poses",
        "--scene BARE --frames-root .",
        "--out fly.gif --save-depth",
        "--checkpoint weights.pt --encoding cape",
        "--checkpoint weights.pt --arch paper",
        "--model metaview --encoding cape",
        "--model metaview --window 2",
        "--model metaview --context-level 0",
        "--model metaview --together 2",
        "--model metaview --backbone directory",
        "--geometry directory",
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(scene, flags, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bare = shutil.copytree(scene / "images", tmp_path_factory.mktemp("bare") / "photos")
    paths = {"SCENE": scene, "PHOTO": scene / "images/000.png", "BARE": bare}
    args = [paths.get(word, word) for word in flags.split()]
    last_flag = [word for word in flags.split() if word.startswith("--")][-1]
    assert get_refusal_message(sample, "--scene", scene, *args).startswith(f"error: {last_flag} ")
    assert not list(tmp_path.iterdir())


def test_the_viewer_lists_no_flag_that_it_ignores(capsys):
    with pytest.raises(SystemExit):
        viewer.parse_args(["--help"])
    text = capsys.readouterr().out
    assert "--window" in text and "--together" not in text
