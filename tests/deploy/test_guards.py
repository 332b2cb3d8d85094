"""Guards over three replicas and a real Valkey. With -s, they print their figures."""

import contextlib
import json
import time
import urllib.request

import pytest

from gateway import eventually
from servers import reply
from test_share import EXPERIMENT, Fleet

GUARDED = EXPERIMENT + 'guard = { thumbs_up = "higher" }'
PROMISED_SECONDS = 5


@pytest.fixture
def fleet(tokenweir, tmp_path):
    with contextlib.ExitStack() as stack:
        fleet = Fleet(tokenweir, tmp_path, stack)
        fleet.start(1)
        yield fleet


def ask(gateway, user):
    with gateway.chat(user=f"u{user}") as answer:
        return answer.headers["x-tokenweir-id"], answer.headers["x-tokenweir-arm"].removeprefix("cooler=")


def dislike_cool(replicas, users):
    """Each score goes to another replica than its request, so that none could judge by itself."""
    for user in users:
        name, arm = ask(replicas[user % len(replicas)], user)
        score = json.dumps({"id": name, "metric": "thumbs_up", "value": arm != "cool"}).encode()
        other = replicas[(user + 1) % len(replicas)]
        with reply(f"{other.url}/tokenweir/feedback", {"content-type": "application/json"}, score) as answer:
            assert answer.status < 300


def arms(gateway):
    return {ask(gateway, user)[1] for user in range(8)}


def status(gateway):
    [experiment] = gateway.state()["experiments"]
    return next(arm["status"] for arm in experiment["arms"] if arm["name"] == "cool")


def set_stop(gateway, method):
    url = f"{gateway.admin}/api/experiments/cooler/arms/cool/stop"
    with urllib.request.urlopen(urllib.request.Request(url, method=method), timeout=60) as answer:
        assert json.load(answer)["saved"]


def all_become(replicas, wanted):
    eventually(lambda: all(status(one) == wanted for one in replicas))


def test_three_replicas_pool_their_evidence_and_all_stop_the_arm(fleet):
    url = fleet.valkey().url
    replicas = [fleet.replica(url, GUARDED) for _ in range(3)]
    dislike_cool(replicas, range(80))
    began = time.monotonic()
    all_become(replicas, "stopped")
    took = time.monotonic() - began
    print(f"\nall three had stopped the arm {took:.2f} s after the last score")
    assert took < PROMISED_SECONDS
    assert [arms(one) for one in replicas] == [{"control"}] * 3
    eventually(lambda: all("arm_harmful" in one.findings() for one in replicas))

    # A new replica has a folder of its own, and serves the arm to nobody.
    replicas.append(fleet.replica(url, GUARDED))
    assert arms(replicas[-1]) == {"control"}

    set_stop(replicas[1], "DELETE")
    all_become(replicas, "running")
    time.sleep(1)
    assert [arms(one) for one in replicas] == [{"control", "cool"}] * 4


def test_a_stop_outlasts_valkey_and_one_made_without_it_spreads_later(fleet):
    first = fleet.valkey()
    replicas = [fleet.replica(first.url, GUARDED) for _ in range(3)]
    first.kill()
    eventually(lambda: all("guard_state_failing" in one.findings() for one in replicas))
    dislike_cool(replicas[:1], range(80))
    all_become(replicas[:1], "stopped")
    assert status(replicas[1]) == "running"

    fleet.valkey(port=first.port)
    all_become(replicas, "stopped")
    eventually(lambda: not any("guard_state_failing" in one.findings() for one in replicas))
