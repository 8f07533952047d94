"""Runs the job on stand-ins: `python -m scaling.simulate PART RANKS FOLDER RESULT`."""

from gevent import monkey

monkey.patch_all()  # before anything imports `threading`: the library's threads become greenlets

import gc  # noqa: E402
import logging  # noqa: E402
import pickle  # noqa: E402
import sys  # noqa: E402
from pathlib import Path  # noqa: E402

from scaling import job, sharing, standins  # noqa: E402
from support.counted_ranks import by_phase  # noqa: E402

if __name__ == "__main__":
    part, world, folder, result = sys.argv[1:]
    logging.getLogger("anyshard").setLevel(logging.ERROR)  # each rank would say that it waits
    gc.disable()  # each collection would walk the objects of all ranks
    sharing.install()
    phases = by_phase(standins.Cluster(int(world), folder).run(job.PARTS[part]))
    Path(result).write_bytes(pickle.dumps(phases))
