"""Directory traversal: the depth limit and symbolic links."""

import pytest

from jbc.errors import InputError
from jbc.runtime.directories import MAX_DEPTH, SYMLINK_LOOPS, walk_directory


def create_nested_file(root, depth):
    directory = root.joinpath(*["d"] * depth)
    directory.mkdir(parents=True)
    (directory / "a.png").touch()
    return directory / "a.png"


def test_walk_directory_reaches_the_depth_limit(tmp_path):
    file = create_nested_file(tmp_path, MAX_DEPTH)
    assert list(walk_directory(tmp_path)) == [(file, "")]


@pytest.mark.parametrize(
    "arguments",
    [
        ["audit", "deep"],
        ["segment", "deep", "--out", "out"],
        ["segment", "a.png", "--truth", "deep", "--out", "out"],
        ["segment", "a.png", "--mask", "deep", "--out", "out"],
    ],
)
def test_commands_reject_tree_beyond_the_depth_limit(cli, tmp_path, arguments):
    create_nested_file(tmp_path / "deep", MAX_DEPTH + 1)
    (tmp_path / "a.png").touch()
    result = cli(*arguments)
    assert result.exit_code == 2 and f"depth limit of {MAX_DEPTH}" in result.stderr


def test_walk_directory_skips_links_to_ancestors(tmp_path):
    file = create_nested_file(tmp_path / "data", 1)
    create_nested_file(tmp_path / "unrelated", 1)
    targets = {"parent": "..", "outside": "../..", "itself": "itself"}
    for name, target in targets.items():
        file.with_name(name).symlink_to(target)
    expected = {file.with_name(name): SYMLINK_LOOPS for name in targets}
    assert dict(walk_directory(tmp_path / "data")) == expected | {file: ""}


@pytest.mark.parametrize("is_cycle", [True, False])
def test_walk_directory_rejects_cycles_and_exponential_paths(tmp_path, is_cycle):
    directories = [tmp_path / str(index) for index in range(2 if is_cycle else 25)]
    for index, directory in enumerate(directories):
        directory.mkdir()
        if index or is_cycle:
            for name in "ab":
                (directory / name).symlink_to(directories[index - 1])
    with pytest.raises(InputError, match="Symbolic links"):
        list(walk_directory(directories[-1]))
