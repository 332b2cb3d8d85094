"""Each way to install gives a program that runs the demo, away from the checkout.

Builds use the debug profile and the checkout's compiled dependencies. `tokenweir` itself is compiled
anew each time.
"""

import json
import shutil
import sys
import tarfile
import tomllib

import pytest

from programs import ROOT, TARGET, output, tool

VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]


@pytest.fixture(scope="module")
def dependencies(tmp_path_factory):
    """A copy: Cargo takes this package for one and the same wherever it lies, and would mix the builds."""
    folder = tmp_path_factory.mktemp("target")
    ours = shutil.ignore_patterns("tokenweir*", "libtokenweir*")
    shutil.copytree(TARGET / "debug/build", folder / "debug/build")
    shutil.copytree(TARGET / "debug/.fingerprint", folder / "debug/.fingerprint", ignore=ours)
    (folder / "debug/deps").mkdir()
    for file in (TARGET / "debug/deps").iterdir():
        # Test programs have no suffix, and are most of the folder.
        if file.suffix in {".rlib", ".rmeta", ".so", ".d"} and "tokenweir" not in file.name:
            shutil.copy2(file, folder / "debug/deps")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def build(dependencies):
    """The environment for a build."""
    for fingerprint in dependencies.glob("debug/.fingerprint/tokenweir-*"):
        shutil.rmtree(fingerprint)
    return {"CARGO_TARGET_DIR": str(dependencies), "CARGO_INCREMENTAL": "0"}


@pytest.fixture
def source(tmp_path):
    """A repository with the working tree as its one commit, so that uncommitted changes are tested too."""
    folder = tmp_path / "source"
    for name in output("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@test.invalid"]
    for command in [["init"], ["add", "."], ["commit", "--message", "The working tree"]]:
        output(*git, *command, cwd=folder, env={"GIT_CONFIG_GLOBAL": "/dev/null"})
    return folder


def cargo_install(tmp_path, build, *args):
    output("cargo", "install", "--locked", "--debug", "--root", tmp_path, *args, cwd=tmp_path, env=build)
    return tmp_path / "bin/tokenweir"


def runs_the_demo(program, tmp_path):
    assert output(program, "--version") == f"tokenweir {VERSION}\n"
    output(program, "demo", "--requests", "200", "--audit-dir", "audit", cwd=tmp_path)
    assert len(output(program, "audit", "list", "--json", "--dir", "audit", cwd=tmp_path).splitlines()) == 200


def test_cargo_installs_from_the_package_archive(source, build, dependencies, tmp_path):
    output("cargo", "package", "--locked", "--no-verify", cwd=source, env=build)
    shutil.rmtree(source)
    with tarfile.open(dependencies / f"package/tokenweir-{VERSION}.crate") as archive:
        archive.extractall(tmp_path, filter="data")
    runs_the_demo(cargo_install(tmp_path, build, "--path", f"tokenweir-{VERSION}"), tmp_path)


def test_cargo_installs_from_a_git_url(source, build, tmp_path):
    program = cargo_install(tmp_path, build, "--git", source.as_uri(), "tokenweir")
    shutil.rmtree(source)
    runs_the_demo(program, tmp_path)


def test_pip_installs_the_wheel(source, build, tmp_path):
    output(tool("maturin"), "build", "--profile", "dev", "--out", tmp_path, cwd=source, env=build)
    shutil.rmtree(source)
    [wheel] = tmp_path.glob("*.whl")
    assert wheel.name.startswith(f"tokenweir-{VERSION}-py3-none-manylinux")
    output(sys.executable, "-m", "venv", tmp_path / "venv")
    output(tmp_path / "venv/bin/pip", "install", "--no-index", wheel)
    runs_the_demo(tmp_path / "venv/bin/tokenweir", tmp_path)


def test_the_images_context_has_the_workspace_and_what_the_program_is_compiled_from(source, tmp_path):
    rules = (ROOT / "docker/Dockerfile.dockerignore").read_text().splitlines()
    context = tmp_path / "context"
    for name in [rule[1:] for rule in rules if rule.startswith("!")]:
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).rename(context / name)
    workspace = json.loads(output("cargo", "metadata", "--no-deps", "--format-version=1", cwd=context))
    assert "tokenweir" in {package["name"] for package in workspace["packages"]}
    # Cargo's own list of the files that went into the binary.
    inputs = (TARGET / "debug/tokenweir.d").read_text().strip().split(f" {ROOT}/")[1:]
    assert "src/main.rs" in inputs
    assert [name for name in inputs if not (context / name).exists()] == []
