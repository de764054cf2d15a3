"""The process that runs one simulation for `sim.parallel`. It reads its arguments and writes its messages as pickles.

It ends as soon as its standard input is closed, so it cannot outlive its parent, however that ends.
"""

import os
import pickle
import sys
import threading


def main() -> None:
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that no library prints among the messages
    arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()

    from nodesmith.files.errors import InputError
    from nodesmith.sim.run import simulate

    def send(message: object) -> None:
        pickle.dump(message, channel)
        channel.flush()

    try:
        send(simulate(**arguments, on_progress=send, on_warning=send))
    except InputError as error:
        send(InputError(str(error)))


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
