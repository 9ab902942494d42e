"""Time stamps and random identifiers, from which scripts name their outputs."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites, within


@rewrites(
    *within("datetime", "datetime.now datetime.utcnow datetime.today date.today"),
    *within("uuid", "uuid1 uuid4"),
    *within("secrets", "token_bytes token_hex token_urlsafe randbits randbelow"),
    "os.urandom",
    "time.strftime",
)
def unique_name(call: cst.Call, module: Context) -> cst.Call:
    """Otherwise ranks disagree about where `runs/<now>/` is."""
    return module.wrap(call, "once")
