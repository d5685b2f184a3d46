"""A job of two ranks, in which rank 1 goes wrong after a checkpoint was saved.

python failing.py FOLDER HOW
"""

import os
import signal
import sys
import time

import fusile as fs

folder, how = sys.argv[1:]
if how == "never starts" and "1" in (os.environ.get("PMI_RANK"), os.environ.get("PMIX_RANK")):
    time.sleep(1000)

world = fs.distributed.init(timeout=1 if how == "never starts" else 200)
x = fs.asarray([1.0, 2.0], fs.float32)
world.save(f"{folder}/checkpoint", {"x": world.all_reduce(x)})
world.barrier()  # nothing is left to compile, so a short timeout will do

if how in ("never arrives", "stalls"):
    world.timeout = 1
if world.rank == 1:
    match how:
        case "raises":
            raise LookupError("no such shard")
        case "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        case "exits":
            sys.exit()
        case "never arrives":
            time.sleep(1000)
        case "stalls":  # after the ranks have met, when the others are inside the library
            world.timeout = 1000
            world._channel._carrier.run = lambda *_: time.sleep(1000)

world.save(f"{folder}/checkpoint", {"x": world.all_reduce(fs.asarray([0.0, 0.0], fs.float32))})
print("it went on")
