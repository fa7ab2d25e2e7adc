"""Time networks beside their peers.

    python -m benchmarks.networks [CASE ...] [--scale 0.1] [--device cuda]

patchimp's time is one whole call, with tracing, compiling and checks but not Python's imports. A
peer is tuned: it has every core and the batch size that suits it best. It is warmed up, timed on a
few features and scaled up to all features and draws.
The difference is the largest from the loop's predictions, with the same donors, as a share
of their standard deviation.
"""

import os
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from captum.attr import FeaturePermutation

import patchimp as pi
from benchmarks import architectures as nets
from benchmarks.timing import (
    CORES,
    MANY_CORES,
    RACE_COLUMNS,
    Race,
    import_everything,
    run_cases,
    timed,
)

DRAWS = 5
BATCH = 512
PEER_FEATURES = 4
SIZES = (16, 32, 64, 128, 256, 512, 2048)
GPU_SIZES = (512, 2048, 8192)


class Job(NamedTuple):
    patches: np.ndarray
    windows: tuple[int, ...]
    layout: str = "channels_first"

    @classmethod
    def of(cls, points, channels, windows, scale, layout="channels_first"):
        points = max(round(points * scale), 16)
        return cls(nets.random_patches(points, channels, max(windows)), windows, layout)

    def arrays(self):
        order = (0, 1, 2, 3) if self.layout == "channels_first" else (0, 2, 3, 1)
        return [crop.transpose(order).copy() for crop in nets.crops(self.patches, self.windows)]

    def batches(self, size=BATCH):
        return [slice(start, start + size) for start in range(0, len(self.patches), size)]

    def scaled_up(self, seconds, passes):
        return seconds / passes * (DRAWS * self.patches.shape[1] + 1)

    def run(self, predictor, target, device=None, **options):
        """Return the seconds of patchimp's whole call, and its result."""

        def call():
            store = pi.from_arrays(self.patches, target=target)
            inputs = pi.Inputs(list(self.windows), layout=self.layout)
            model = pi.Model(predictor, inputs, device=device)
            return pi.importance(
                model, store, pi.Permutation(draws=DRAWS), progress=False, **options
            )

        import_everything()
        return timed(call)


def plain_loop(net, job, tensors, donors, size, features=PEER_FEATURES):
    """Predict the swaps of the first few features, made by `torch.where` on batches."""
    channels = torch.arange(job.patches.shape[1], device=donors.device)[:, None, None]
    with torch.no_grad():
        outputs = [
            net(
                *[
                    torch.where(channels == feature, tensor[donors[rows]], tensor[rows])
                    for tensor in tensors
                ]
            )
            for feature in range(features)
            for rows in job.batches(size)
        ]
    return torch.cat(outputs).reshape(features, -1).cpu().numpy()


def captum(net, job, tensors, size, per_eval):
    """Run Captum on a few features, of which the last holds all the channels that are left."""
    groups = torch.arange(job.patches.shape[1], device=tensors[0].device)
    masks = tuple(groups.clamp(max=PEER_FEATURES - 1)[None, :, None, None] for _ in tensors)
    for rows in job.batches(size // per_eval):
        inputs = tuple(tensor[rows] for tensor in tensors)
        attributions = FeaturePermutation(net).attribute(
            inputs, feature_mask=masks, perturbations_per_eval=per_eval
        )
    return attributions[0].sum().item()  # waits for a GPU


def in_place_loop(predict, job, arrays, donors, size, features=PEER_FEATURES):
    """Swap one channel in place, predict in batches, and put it back."""
    outputs = []
    for feature in range(features):
        views = [
            array[:, feature] if job.layout == "channels_first" else array[..., feature]
            for array in arrays
        ]
        kept = [view.copy() for view in views]
        for view, own in zip(views, kept, strict=True):
            view[:] = own[donors]
        outputs += [predict([array[rows] for array in arrays]) for rows in job.batches(size)]
        for view, own in zip(views, kept, strict=True):
            view[:] = own
    return np.concatenate(outputs).reshape(features, -1)


def tuned(loop, job, sizes):
    """Return a loop's best batch size, its seconds at that size by name, and its predictions."""
    sizes = {min(size, len(job.patches)) for size in sizes}
    size = min(sizes, key=lambda size: timed(partial(loop, size, 1), repeats=3)[0])
    seconds, expected = timed(partial(loop, size), repeats=2)
    return size, {f"loop, batches of {size}": job.scaled_up(seconds, PEER_FEATURES)}, expected


def torch_case(name, net, job, least, device=None):
    torch.set_num_threads(CORES)
    net = net.to(device)
    tensors = [torch.from_numpy(array).to(device) for array in job.arrays()]
    with torch.no_grad():
        target = torch.cat([net(*[tensor[rows] for tensor in tensors]) for rows in job.batches()])
    seconds, result = job.run(net, target.cpu().numpy().ravel(), device)

    donors = torch.from_numpy(_first_donors(result)).to(device)
    loop = partial(plain_loop, net, job, tensors, donors)
    size, peers, expected = tuned(loop, job, GPU_SIZES if device else SIZES)
    for per_eval in (1, 2):
        taken, _ = timed(partial(captum, net, job, tensors, size, per_eval), repeats=2)
        peer = f"Captum, batches of {size}, {per_eval} per call"
        peers[peer] = job.scaled_up(taken, PEER_FEATURES + 1)
    race = _row(name, peers, seconds, result, expected, least)
    return race._replace(tolerance=1e-2) if device else race  # TF32 rounds more


def loop_case(name, predictor, predict, job, least):
    arrays = job.arrays()
    seconds, result = job.run(predictor, predict(arrays).ravel())
    loop = partial(in_place_loop, predict, job, arrays, _first_donors(result))
    _, peers, expected = tuned(loop, job, SIZES)
    return _row(name, peers, seconds, result, expected, least)


def _first_donors(result):
    return result["donor"].isel(model=0, draw=0).values.astype(np.int64)


def _row(name, peers, seconds, result, expected, least):
    predicted = result["prediction"].isel(model=0, draw=0, feature=slice(PEER_FEATURES)).values
    peer = min(peers, key=peers.get)
    case, route = f"{name}, {result.sizes['point']:,} points", result["route"].item()
    difference = float(np.abs(predicted - expected).max() / expected.std())
    return Race(case, peer, peers[peer], seconds, least, route, difference, tolerance=1e-3)


def _two_windows(name, points, least, scale, device):
    design = nets.DESIGNS[name]
    job = Job.of(points, design.channels, design.windows, scale)
    return torch_case(name, nets.built(nets.TwoWindows, design), job, least, device)


def wide(scale=1, device=None):
    return _two_windows("wide", 512, 2 if device else 3, scale, device)


def lean(scale=1, device=None):
    return _two_windows("lean", 512, 3 if device else 4 if MANY_CORES else 5.1, scale, device)


def mid(scale=1, device=None):
    return _two_windows("mid", 2_000, 3 if MANY_CORES else 2.8, scale, device)


def few(scale=1, device=None):
    return _two_windows("few", 10_000, 2 if MANY_CORES else 2.3, scale, device)


def mlp(scale=1, device=None):
    job = Job.of(2_000, 60, (9,), scale)
    return torch_case("MLP", nets.built(nets.perceptron, 60, 9), job, 8, device)


def lean_keras(scale=1, device=None):
    if device:
        return None
    os.environ.setdefault("KERAS_BACKEND", "jax")
    design = nets.DESIGNS["lean"]
    model = nets.two_windows_in_keras(design)
    job = Job.of(512, design.channels, design.windows, scale, "channels_last")
    return loop_case("lean in Keras", model, model.predict_on_batch, job, 2)


def lean_onnx(scale=1, device=None):
    if device:
        return None
    design = nets.DESIGNS["lean"]
    job = Job.of(512, design.channels, design.windows, scale)
    with tempfile.TemporaryDirectory() as folder:
        path = exported(nets.built(nets.TwoWindows, design), job, Path(folder, "lean.onnx"))
        return loop_case("lean in ONNX", path, onnx_predictor(path, CORES), job, 2)


def plain_stack(scale=1, device=None):
    job = Job.of(1_000, 30, (17,), scale)
    return torch_case("held out: pooled stack", nets.built(nets.plain_stack, 30), job, 1, device)


def attention(scale=1, device=None):
    job = Job.of(700, 45, (12,), scale)
    return torch_case("transformer", nets.built(nets.Attention, 45), job, 1.6, device)


def dilated(scale=1, device=None):
    job = Job.of(3_000, 20, (11,), scale)
    return torch_case("held out: dilated", nets.built(nets.Dilated, 20), job, 1, device)


def exported(net, job, path):
    names = [f"window{window}" for window in job.windows]
    example = tuple(torch.from_numpy(array[:2]) for array in job.arrays())
    with warnings.catch_warnings(action="ignore"):
        axes = {name: {0: "rows"} for name in names}
        torch.onnx.export(net, example, path, input_names=names, dynamic_axes=axes, dynamo=False)
    return path


def onnx_predictor(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    names = [declared.name for declared in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


CASES = [wide, lean, mid, few, mlp, lean_keras, lean_onnx, plain_stack, attention, dilated]

if __name__ == "__main__":
    device = {"help": "such as cuda; only the PyTorch cases then run"}
    run_cases(__doc__, CASES, RACE_COLUMNS, options={"--device": device})
