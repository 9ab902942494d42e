"""The name under which the first release's pickles of a `Trace` look for `SourceLine`."""

from globalmode.comm.source_lines import SourceLine

Source = SourceLine
