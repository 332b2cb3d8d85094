"""One browser, and one gateway with traffic."""

from collections.abc import Iterator

import pytest
from playwright.sync_api import Browser

import rig as rigs
from console import Console, chromium, console_in
from rig import TOKENWEIR, Rig, World


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    if not TOKENWEIR.is_file():
        pytest.fail(f"{TOKENWEIR} is missing: use tests/console/run", pytrace=False)
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def world() -> Iterator[World]:
    with Rig() as rig:
        yield rigs.world(rig)


@pytest.fixture
def rig() -> Iterator[Rig]:
    with Rig() as rig:
        yield rig


@pytest.fixture
def console(browser: Browser) -> Iterator[Console]:
    with console_in(browser) as console:
        yield console


@pytest.fixture(scope="session", autouse=True)
def no_measurements() -> Iterator[None]:
    """Most tests count what an engine gets. Those about measuring say `measure = true`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENWEIR_MEASURE", "false")
        yield
