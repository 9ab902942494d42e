"""Opening a file for writing."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites
from globalmode_rewriter.syntax import argument, may_write


@rewrites("builtins.open", "io.open", "gzip.open", "bz2.open", "lzma.open", passed_to="once")
@rewrites("codecs.open", "tarfile.open", "wave.open", "io.FileIO", "h5py.File")
@rewrites("gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile", "tarfile.TarFile", "zipfile.ZipFile")
def opening(call: cst.Call, module: Context) -> cst.Call:
    """The first rank gets the file and the others a stand-in, so `json.dump` and the like need no change."""
    return module.wrap(call, "once") if may_write(argument(call, 1, "mode")) else call
