"""Functions that write a file."""

from __future__ import annotations

from globalmode_rewriter import cst
from globalmode_rewriter.context import Context
from globalmode_rewriter.registry import rewrites, within


@rewrites(
    *within("torch", "save jit.save export.save onnx.export"),
    *within("numpy", "save savez savez_compressed savetxt"),
    *within("safetensors", "torch.save_file torch.save_model numpy.save_file"),
    *within("matplotlib", "pyplot.savefig pyplot.imsave image.imsave"),
    *within("diffusers.utils", "export_to_gif export_to_video export_to_ply export_to_obj"),
    *within("torchvision", "utils.save_image io.write_png io.write_jpeg io.write_video io.write_file"),
    *within(
        "imageio", "imwrite imsave mimwrite mimsave v2.imwrite v2.imsave v2.mimwrite v2.mimsave v3.imwrite"
    ),
    *within("scipy", "io.savemat io.wavfile.write sparse.save_npz"),
    *within("pyarrow", "parquet.write_table feather.write_feather"),
    "cv2.imwrite",
    "faiss.write_index",
    "joblib.dump",
    "pandas.to_pickle",
    "skimage.io.imsave",
    "soundfile.write",
    "tifffile.imwrite",
    "torch.hub.download_url_to_file",
    "torchaudio.save",
    "urllib.request.urlretrieve",
    passed_to="once",
)
def writer(call: cst.Call, module: Context) -> cst.Call:
    """Otherwise every rank writes the same file at the same time."""
    return module.wrap(call, "once")
