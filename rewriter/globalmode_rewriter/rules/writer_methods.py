"""Methods that write a file if their object is what their name suggests."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites_method


@rewrites_method(
    "save savefig tofile dump extractall export_chrome_trace write_html write_image",
    "save_pretrained save_config save_model save_adapter save_lora_weights save_vocabulary",
    "save_to_disk push_to_hub to_json_file write_csv write_json write_parquet",
    "to_csv to_json to_parquet to_pickle to_excel to_feather to_hdf to_html to_latex",
    "to_markdown to_netcdf to_sql to_stata to_xml",
)
def writer_method(call: cst.Call, module: Context) -> cst.Call:
    """Only the running program knows the type of `image` in `image.save(path)`, so the runtime decides."""
    function = cst.ensure_type(call.func, cst.Attribute)
    # An array's `dump` takes a path alone. Serialisers dump to an open file, which `open` takes care of.
    if not call.args or (function.attr.value == "dump" and len(call.args) > 1):
        return call
    return module.wrap(call, "maybe_once")
