"""Where a run's time goes."""

from collections.abc import Mapping

Shares = dict[str, dict[str, float]]


def shares(seconds: Mapping[str, Mapping[str, float]], counts: Mapping[str, int], elapsed: float) -> Shares:
    """For each kind of node, the fraction of its time in each activity. The rest is waiting."""
    result = {}
    for role, spent in seconds.items() if elapsed else ():
        busy = {activity: value / (elapsed * counts[role]) for activity, value in sorted(spent.items())}
        result[role] = {
            name: round(share, 3) for name, share in {**busy, "waiting": max(0, 1 - sum(busy.values()))}.items()
        }
    return result


def bottleneck(time_shares: Shares) -> str | None:
    """The main activity of the kind of node that waits least."""
    if not time_shares:
        return None
    busiest = min(time_shares.values(), key=lambda spent: spent["waiting"])
    return max(busiest.keys() - {"waiting"}, key=lambda activity: busiest[activity])
