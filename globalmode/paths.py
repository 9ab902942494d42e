"""Where this package is installed, for code that tells our frames and files from the user's."""

import os

PACKAGE = os.path.dirname(__file__) + os.sep
