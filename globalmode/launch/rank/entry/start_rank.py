"""The program of a rank: `python start_rank.py FOLDER MODULE` calls that module's `main`.

Python puts a program's folder first on the path, so this one has a folder to itself. With `python -m`
it would be the working folder, where a user's random.py could shadow Python's own.
"""

import sys
from importlib import import_module

if __name__ == "__main__":
    import_module(sys.argv[2]).main()
