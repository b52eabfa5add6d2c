"""The worker's entry point, run by path in an interpreter where trtbisect is not installed."""

import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("trtbisect needs Python 3.8 or later here, and this is " + sys.version.split()[0])
    folder = os.path.dirname(os.path.realpath(__file__))
    # As a package, and off the path, this folder's files can hide no other module.
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    package = sys.modules["trtbisect_worker"] = type(sys)("trtbisect_worker")
    package.__path__ = [folder]
    __import__("trtbisect_worker.serve").serve.main()
