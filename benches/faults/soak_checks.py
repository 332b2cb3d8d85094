"""What must hold after the soak. Each check returns its claims, and whether they hold."""

import statistics
import subprocess
from collections import Counter
from typing import Any

from rig import Metrics
from saboteur import MARK
from soak_clients import BURST, Observed
from soak_faults import Faults

Entry = dict[str, Any]
MAX_GROWTH = 1.1
# Of the requests sent while a backend is sabotaged, its errors may reach this share. Others are down too.
MOST_SABOTAGED = 0.05
# Of the requests in bursts, this share must wait in the queue for over 0.1 s.
LEAST_HELD = 0.25
# Requests without a key may leave this many records, and one more for every so many seconds.
KEYLESS_BURST, KEYLESS_SECONDS = 100, 10
# A full disk may also cost this many lines that are no request's, such as a backend's return.
OTHER_LINES = 10
# The outcomes that a record may have, by what its client saw.
OUTCOMES = {
    "whole": {"ok"},
    "told of a break": {"truncated"},
    "400": {"refused"},
    "left": {"client_closed", "ok", "truncated"},
    MARK: {"engine_error"},
}


def check_log(faults: Faults, metrics: Metrics, seconds: float) -> dict[str, bool]:
    rig = faults.rig
    entries = list(rig.entries())
    requests = [entry for entry in entries if entry["type"] == "request"]
    keyed = [record for record in requests if record.get("request_id") != "keyless"]
    records = {record.get("request_id", ""): record for record in keyed}
    verify = subprocess.run(
        [rig.binary, "audit", "verify", "--dir", "audit"], cwd=rig.folder, capture_output=True
    )
    reloads = Counter("error" in entry for entry in entries if entry["type"] == "reload")
    asked = (
        faults.counts["good reloads"],
        faults.counts["bad reloads"] + faults.counts["reloads that met a frozen backend"],
    )
    counted = sum(entry["requests"] for entry in entries if entry["type"] == "keyless")
    return {
        **check_outcomes(faults, records),
        f"{len(keyed) - len(records)} requests have a second record": len(keyed) == len(records),
        **check_losses(faults, records, metrics.total("tokenweir_audit_lost_total")),
        **check_sabotage(faults),
        **check_drains(faults, records),
        **check_bursts(faults, records),
        **check_floods(faults, len(requests) - len(keyed), counted, seconds),
        f"audit verify exits with {verify.returncode}": verify.returncode == 0,
        f"{reloads[False]} reloads taken and {reloads[True]} refused": (reloads[False], reloads[True])
        == asked,
    }


def check_outcomes(faults: Faults, records: dict[str, Entry]) -> dict[str, bool]:
    table = Counter[tuple[str, str, str]]()
    wrong = 0
    for name, seen in faults.clients.observed.items():
        outcome = records[name]["outcome"] if name in records else "no record"
        table[seen.behaviour, seen.saw, outcome] += 1
        is_spoilt = name in faults.fleet.saboteur.spoilt
        allowed = OUTCOMES.get(seen.saw, set()) | (
            OUTCOMES[MARK] if is_spoilt and seen.saw == "left" else set()
        )
        # Whether a record may be missing is for `check_losses`.
        agrees = outcome in allowed or (name not in records and seen.saw in OUTCOMES)
        wrong += not agrees or (seen.saw == MARK and not is_spoilt)
    print("\n| the client | saw | recorded | requests |\n|---|---|---|---|")
    for (behaviour, saw, outcome), count in sorted(table.items()):
        print(f"| {behaviour} | {saw} | {outcome} | {count} |")
    retried = sum(record.get("route", {}).get("attempts", 0) > 1 for record in records.values())
    print(f"\n{retried} requests took more than one attempt\n")
    return {f"{wrong} requests failed without sabotage, hung, or differ from their record": wrong == 0}


def check_losses(faults: Faults, records: dict[str, Entry], lost: float) -> dict[str, bool]:
    observed = faults.clients.observed
    missing = [seen for name, seen in observed.items() if name not in records]
    # A record is written a moment before or after its client is done, and slow readers are done much later.
    periods = [(began - 1, ended + 1) for began, ended in faults.periods["full disk"]]
    unexcused = sum(not any(seen.began < z and a < seen.ended for a, z in periods) for seen in missing)
    unknown = len(records.keys() - observed.keys())
    return {
        f"{len(records)} records for {len(observed)} requests, and {unknown} for none": unknown == 0,
        f"{unexcused} records are missing from times when the disk had room": unexcused == 0,
        f"{len(missing)} records are missing, and audit_lost_total is {lost:.0f}": len(missing)
        <= lost
        <= len(missing) + OTHER_LINES * len(periods),
    }


def check_sabotage(faults: Faults) -> dict[str, bool]:
    observed = faults.clients.observed.values()
    periods = faults.periods["sabotage"]
    exposed = sum(
        seen.behaviour.startswith("reads") and any(a <= seen.began < z for a, z in periods)
        for seen in observed
    )
    failed = sum(seen.saw == MARK for seen in observed)
    spoilt = len(faults.fleet.saboteur.spoilt)
    claim = f"a backend spoilt {spoilt} requests, and {failed} of {exposed} clients then saw its error"
    return {claim: spoilt > 0 and failed <= MOST_SABOTAGED * exposed}


def check_drains(faults: Faults, records: dict[str, Entry]) -> dict[str, bool]:
    def is_misrouted(seen: Observed, url: str) -> bool:
        return any(a < seen.began and seen.ended < z for a, z in faults.periods.get(url, ()))

    # A request whose client left may be sent on after that client is done.
    misrouted = sum(
        seen.saw != "left" and is_misrouted(seen, records[name].get("backend", ""))
        for name, seen in faults.clients.observed.items()
        if name in records
    )
    statuses = dict(faults.drain_statuses)
    claim = f"the drain API answered {statuses}, and {misrouted} requests went to a backend that drained"
    return {claim: statuses.keys() == {200} and misrouted == 0}


def check_bursts(faults: Faults, records: dict[str, Entry]) -> dict[str, bool]:
    names = [name for name, seen in faults.clients.observed.items() if seen.behaviour == BURST]
    waits = [records[name].get("route", {}).get("queue_ms", 0) for name in names if name in records]
    held = sum(wait > 100 for wait in waits)
    return {f"{held} of {len(waits)} requests in bursts waited in the queue": held > LEAST_HELD * len(waits)}


def check_floods(faults: Faults, recorded: int, counted: int, seconds: float) -> dict[str, bool]:
    statuses = faults.keyless_statuses
    is_bounded = recorded <= KEYLESS_BURST + seconds / KEYLESS_SECONDS + 1
    claim = f"requests without a key got {dict(statuses)}: {recorded} were recorded and {counted} counted"
    return {claim: statuses.keys() == {401} and recorded + counted == statuses.total() and is_bounded}


def check_gauges(metrics: Metrics) -> dict[str, bool]:
    names = ("requests_in_flight", "queue_requests", "queue_bytes")
    gauges = {name: metrics.series(f"tokenweir_{name}") for name in names}
    return {f"{name} ends at {values}": bool(values) and not any(values) for name, values in gauges.items()}


def check_growth(samples: list[tuple[float, int]], peak: float) -> dict[str, bool]:
    """The first fifth fills the caches. The last is compared with the second."""
    fifths = [samples[len(samples) * n // 5 : len(samples) * (n + 1) // 5] for n in range(5)]
    memory = [round(statistics.median(megabytes for megabytes, _ in fifth), 1) for fifth in fifths]
    # Requests that wait for a frozen backend hold files, so the level is the low end.
    files = [round(statistics.quantiles((files for _, files in fifth), n=4)[0]) for fifth in fifths]
    return {
        f"median memory in each fifth: {memory} MB, peak {peak:.1f}": memory[4] <= memory[1] * MAX_GROWTH,
        f"lower quartile of open files in each fifth: {files}": files[4] <= files[1] * MAX_GROWTH + 10,
    }
