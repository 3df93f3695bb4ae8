"""Reads lines of [rule, zone, Unix time, count], and prints the next runs of each by cronsim.

With the argument `local`, cronsim only lists the local times, and docs/schedules.md decides what
becomes of those that the clocks skip or repeat.
"""

import json
import sys
from datetime import datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo, reset_tzpath

from cronsim import CronSim, CronSimError

LONGEST_CHANGE = timedelta(hours=3)


def by_cronsim(rule, zone, after, count):
    runs = CronSim(rule, datetime.fromtimestamp(after, zone))
    return [int(run.timestamp()) for run in islice(runs, count)]


def instants(local, zone):
    both = {int(local.replace(tzinfo=zone, fold=fold).timestamp()) for fold in (0, 1)}
    return sorted(
        it for it in both if datetime.fromtimestamp(it, zone).replace(tzinfo=None) == local
    )


def from_local_times(rule, zone, after, count):
    is_fixed = "*" not in "".join(rule.split()[-5:-3])
    runs, end = set(), datetime.max
    for local in CronSim(
        rule, datetime.fromtimestamp(after, zone).replace(tzinfo=None) - LONGEST_CHANGE
    ):
        if local > end:
            break
        while is_fixed and not instants(local, zone):
            local = local.replace(second=0) + timedelta(minutes=1)
        runs.update(it for it in instants(local, zone)[: 1 if is_fixed else 2] if it > after)
        if len(runs) >= count:
            end = min(end, local + LONGEST_CHANGE)
    return sorted(runs)[:count]


# With no search path, the zones come from the pinned package and not from the system.
reset_tzpath(to=[])
next_runs = from_local_times if sys.argv[1:] == ["local"] else by_cronsim
for line in sys.stdin.readlines():
    rule, zone, after, count = json.loads(line)
    try:
        print(json.dumps(next_runs(rule, ZoneInfo(zone), after, count)))
    except CronSimError:
        print("[]")
