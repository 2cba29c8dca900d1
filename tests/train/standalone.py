"""Replays recorded inputs through exported policies, in a process without ``pipeline``.

Each argument is an exported file, beside an ``inputs.npz``. The outputs go to ``FILE.npz``.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch


def load(file):
    if file.suffix == ".onnx":
        session = onnxruntime.InferenceSession(file)
        manifest = json.loads(session.get_modelmeta().custom_metadata_map["policy.json"])
        names = list(manifest["outputs"])
        return manifest, lambda inputs: dict(zip(names, session.run(names, inputs)))
    extra = {"policy.json": ""}
    module = torch.export.load(file, extra_files=extra).module()

    def step(inputs):
        outputs = module({name: torch.from_numpy(value) for name, value in inputs.items()})
        return {name: value.numpy() for name, value in outputs.items()}

    return json.loads(extra["policy.json"]), step


def replay(file):
    manifest, step = load(file)
    recorded = dict(np.load(file.with_name("inputs.npz")))
    inputs = {name: np.zeros(x["shape"], x["dtype"]) for name, x in manifest["inputs"].items()}
    results = []
    for t in range(len(recorded["is_first"])):
        inputs |= {name: np.array(values[t]) for name, values in recorded.items()}
        results.append(step(inputs))
        inputs |= {
            name: results[-1][f"next_{name}"] for name in inputs if name.startswith("state.")
        }
    np.savez(f"{file}.npz", **{name: [result[name] for result in results] for name in results[0]})


if __name__ == "__main__":
    sys.modules["pipeline"] = None  # Makes any import of it fail.
    for name in sys.argv[1:]:
        replay(Path(name))
