"""Train with workers, a progress bar, logs and checkpoints, then read all of it back."""

import atexit
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from _noisy_layers import NoisyMixer
from _records import Records
from PIL import Image
from tqdm import tqdm


class Waves(torch.utils.data.Dataset):
    def __len__(self):
        return 13

    def __getitem__(self, index):
        wave = np.sin(np.arange(32, dtype=np.float32) * (index + 1)).reshape(4, 8)
        return torch.from_numpy(wave), torch.FloatTensor([index / 13])


def save_picture(pixels, path):
    Image.fromarray(pixels).save(path)


def main():
    name = input("name? ")
    rates = [float(line) for line in sys.stdin]
    out = Path("runs") / name
    out.mkdir(parents=True)
    handlers = [logging.FileHandler(out / "train.log"), logging.StreamHandler()]
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=handlers)
    records = Records(out / "records")
    atexit.register(records.save, "end", 0.0)
    scratch = tempfile.TemporaryDirectory(dir=out, prefix=".")
    atexit.register(scratch.cleanup)

    torch.manual_seed(0)
    model = torch.nn.DataParallel(NoisyMixer(8, 1))
    loader = torch.utils.data.DataLoader(Waves(), batch_size=5, shuffle=True, num_workers=1)
    for rate in rates:
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for x, y in tqdm(loader, desc="progress"):
            prediction = model(x, y[:, 0])
            loss = (prediction - y).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            records.save("loss", loss)
        logging.info("rate %s loss %.5f", rate, loss)
        with tempfile.NamedTemporaryFile(dir=out, delete=False) as file:
            torch.save({"model": model.state_dict(), "last": prediction.detach()}, file)
        os.replace(file.name, out / "last.pt")

    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(f"{folder}/last.txt", prediction.detach(), fmt="%.5f")
        subprocess.run(f"wc -l < {folder}/last.txt >> {out}/lines.txt", shell=True, check=True)
        shutil.copytree(folder, out / "kept")
    with ThreadPoolExecutor(2) as pool:
        pixels = (x.abs() * 100).byte().numpy()
        list(pool.map(save_picture, pixels, [out / f"{index}.png" for index in range(len(x))]))
    json.dump(prediction.flatten().tolist(), open(out / "last.json", "w"))  # noqa: SIM115
    try:
        out.mkdir()
    except FileExistsError as error:
        print("as expected:", error.strerror)

    restored = pickle.loads(pickle.dumps(torch.load(out / "last.pt")))
    print(sorted(restored["model"])[0], restored["last"].shape, records.saved)
    print(
        sorted(name for name in os.listdir(out) if name[0] != "."),
        json.loads((out / "last.json").read_text()),
    )
    print(Path(records.path).read_text(), (out / "train.log").read_text(), Image.open(out / "0.png").size)
    return len(rates) + 1


if __name__ == "__main__":
    sys.exit(main())
