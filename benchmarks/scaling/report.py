"""Prints the counts beside their targets, and the stand-ins' counts beside those of real ranks."""

from scaling import planners
from support.counting import most, most_held, total

TOLERANCE = 0.1
PREDICTED = (
    "rounds",
    "store calls",
    "bytes written",
    "bytes read",
    "connects",
    "reads to connect",
    "bytes to connect",
    "messages",
    "file calls",
    "listed",
)
RESTORES = ("restore", "shared read")
SOURCES = """
stand-ins   The library's own code on every rank, through `Checkpointer`, with a real TCPStore on
            loopback and real files. The state is 12 small tensors under FSDP x TP, on pretended
            hosts of 8 ranks. The ranks are greenlets of one process, and bulk data moves in memory.
            Rank 0 is timed while its own code and store calls run, once the others are there.
real ranks  The same job on processes with gloo, at that one size.
planners    The real planners on Llama's shapes in float32. No data moves."""


def _connections(phases):
    """The most peers that a rank connects to, in all phases together."""
    by_rank = zip(*phases.values(), strict=True)
    return max(len(set().union(*(counts.peers for counts in of_rank))) for of_rank in by_rank)


def _reads_for_a_connection(phases):
    everything = [counts for ranks in phases.values() for counts in ranks]
    return total(everything, "reads to connect") / total(everything, "connects")


def _most_store_calls(phases):
    return most(phases["later save"], "store calls")


def _megabytes_held(phases):
    return most_held(phases["shared read"]) / 1e6


def _calls_for_a_file(phases):
    ranks = phases["shared read"]
    return total(ranks, "file calls") / len(set().union(*(counts.opened for counts in ranks)))


def _calls_for_a_reader(phases):
    ranks = phases["restore"]
    return total(ranks, "file calls") / sum(len(counts.opened) for counts in ranks)


def _listing_ranks(phases):
    return max(sum(counts.n["listed"] > 0 for counts in phases[name]) for name in RESTORES)


def _listed_stats(phases):
    on_disk = phases["restore"][0].n["on disk"]
    return max(total(phases[name], "listed stats") for name in RESTORES) / on_disk


def _blocked(what):
    return lambda phases: phases["later save"][0].n[f"{what} while blocked"]


def _more_rounds(phases):
    return most(phases["large copy"], "rounds") - most(phases["small copy"], "rounds")


# A measure, the function that gives it from all ranks' counts by phase, and the most it may be.
_COUNTED = [
    ("A later save blocks rank 0, ms", lambda p: 1000 * _blocked("seconds")(p), 50),
    ("Rounds in that time", _blocked("rounds"), 1),
    ("Rank 0's store calls in that time", _blocked("store calls"), None),
    ("Most store calls of a rank, whole later save", _most_store_calls, None),
    ("Most connections of a rank", _connections, 999),
    ("Store reads for each end of a connection", _reads_for_a_connection, 1),
    ("Held in the store at once, shared read, MB", _megabytes_held, 256),
    ("Rounds in a restore", lambda p: most(p["restore"], "rounds"), 15),
    ("Rounds in a restore with shared reads", lambda p: most(p["shared read"], "rounds"), 15),
    ("More rounds to copy 200 MiB to a replica than 1 byte", _more_rounds, 0),
    ("File calls for each file read, shared reads", _calls_for_a_file, 10),
    ("The same without sharing, for each rank that reads it", _calls_for_a_reader, 10),
    ("Ranks that list the disk in a restore", _listing_ranks, 1),
    ("Stats in those listings, for each file on the disk", _listed_stats, 1),
]


def _number(value):
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _line(*cells):
    print(f"| {' | '.join(map(str, cells))} |")


def _header(*cells):
    _line(*cells)
    _line(*["---"] * len(cells))


def print_targets(simulated, real):
    """`simulated` has the counts of each size, and `real` those of one."""
    sizes = list(simulated)
    _header("Measure", *(f"{world:,} ranks" for world in sizes), "At most", "", "From")

    def row(measure, values, limit, source="stand-ins"):
        verdict = ""
        if limit is not None:
            verdict = "met" if all(v is None or v <= limit for v in values) else "MISSED"
        _line(measure, *map(_number, values), _number(limit), verdict, source)

    for measure, function, limit in _COUNTED:
        row(measure, [function(simulated[world]) for world in sizes], limit)
    sockets = max(most(ranks, "store sockets") for ranks in real.values())
    values = [sockets if world == len(real["restore"]) else None for world in sizes]
    row("A rank's connections to the store, with the training's", values, 2, "real ranks")

    hosts = [planners.busiest_host(world) for world in sizes]
    received = [busiest / 1e9 for busiest, _, _ in hosts]
    row("70B: weights that the busiest host receives, GB", received, None, "planners")
    shares = [busiest / max(2 * mean, largest) for busiest, mean, largest in hosts]
    row(
        "The same, by the larger of twice the mean and the largest tensor", shares, 1.25, "planners"
    )
    for name, tensor_parallel in (("FSDP", 1), ("TP", 8)):
        ratio = planners.critical_path(tensor_parallel)
        verdict = "met" if ratio <= 1.3 else "MISSED"
        measure = f"8B, {name} on 8 ranks: critical path by what a rank sends"
        _line(measure, _number(ratio), *[""] * (len(sizes) - 1), 1.3, verdict, "planners")
    print(SOURCES)


def print_check(simulated, real):
    """Returns whether each count of each phase, summed over the ranks, is within the tolerance."""
    print(f"All ranks' counts in the whole job, on {len(real['restore'])} ranks:\n")
    _header("Count", "Real ranks", "Stand-ins", "Largest error in a phase", "")
    predicted = True

    def sums(name):
        return [_number(sum(total(r, name) for r in job.values())) for job in (real, simulated)]

    for name in PREDICTED:
        pairs = {phase: (total(real[phase], name), total(simulated[phase], name)) for phase in real}
        errors = {phase: abs(ours - true) / max(true, 1) for phase, (true, ours) in pairs.items()}
        worst = max(errors, key=errors.get)
        predicted &= errors[worst] <= TOLERANCE
        verdict = "met" if errors[worst] <= TOLERANCE else f"MISSED in the {worst}"
        _line(name.capitalize(), *sums(name), f"{errors[worst]:.1%}", verdict)
    _line("Polls, which depend on timing", *sums("polls"), "", "")
    return predicted
