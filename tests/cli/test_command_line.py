import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import patchimp as pi
from patchimp._cli import main
from tests.engine.support import assert_undisturbed, saved_answers, start, wait_until
from tests.reference import of


def patchimp(*arguments, fails=False):
    run = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert bool(run.exit_code) == fails, run.output
    return run.output


def test_help_and_import_load_nothing_heavy():
    code = (
        "import sys, patchimp._cli as cli; cli.main(['--help'], standalone_mode=False);"
        "assert not {'numpy', 'xarray', 'dask', 'torch', 'matplotlib'} & set(sys.modules)"
    )
    assert "demo" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.slow
def test_tables_and_maps_do_not_load_matplotlib():
    code = (
        "import sys, patchimp._cli.showing; from patchimp import compare, summary, to_geotiff;"
        "assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_run_command_does_not_load_what_only_maps_need():
    code = (
        "import sys, patchimp._cli.running;"
        "assert not {'rasterio', 'pyproj', 'scipy.interpolate'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_demo_finds_the_known_drivers_and_can_be_run_twice(tmp_path):
    for _ in range(2):
        assert "wetness" in patchimp("demo", tmp_path)
    table = pd.read_csv(tmp_path / "importance.csv")
    assert list(table["feature"][:3]) == ["wetness", "ndvi", "geology"]
    assert table["importance"][3:].abs().max() < 0.01
    assert (tmp_path / "importance.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo_draws_a_beeswarm_and_a_map_beside_the_ranking(tmp_path):
    from patchimp._cli.demo import run_demo

    ranking, beeswarm, map_ = run_demo(tmp_path)[1].axes[:3]
    assert len(ranking.patches) == 6
    assert sum(len(dots.get_offsets()) for dots in beeswarm.collections) >= 6 * 120
    assert map_.images[0].get_array().shape[:2] == (100, 100)
    assert map_.get_legend().get_texts()[0].get_text().startswith("wetness")


def test_extract_run_and_show(tmp_path):
    import skops.io
    from sklearn.ensemble import RandomForestRegressor

    rasters, points = pi.datasets.landscape(tmp_path)
    path = tmp_path / "store.zarr"
    options = ["--window", 3, "--target", "carbon", "--categorical", "geology"]
    assert "400" in patchimp("extract", rasters, points, path, *options)
    assert "overwrite" in patchimp("extract", rasters, points, path, *options, fails=True)
    assert "geology" in patchimp("show", path, "--plot", tmp_path / "patches.png", "--point", 7)

    store, train = pi.open_store(path), {"split": "train"}
    inputs = pi.Inputs([1, 3], layout="table").fit(store, train)
    inputs.save(tmp_path / "inputs.json")
    forest = RandomForestRegressor(20, random_state=0)
    forest.fit(*inputs.arrays(store, train), np.log1p(store["carbon"][store["split"] == "train"]))
    skops.io.dump(forest, tmp_path / "forest.skops")
    job = tmp_path / "job.toml"
    job.write_text(
        """data = "store.zarr"
        out = "importance.zarr"
        groups = { terrain = ["elevation", "slope"] }
        [permutation]
        draws = 3
        within = 1000
        [models.forest]
        load = "forest.skops"
        inputs = "inputs.json"
        transform = "log1p"
        clip = [0, 40]
        train = { split = "train" }
        """
    )
    assert "trust = true" in patchimp("run", job, fails=True)
    job.write_text(job.read_text() + "trust = true")
    assert f"Predictions:  {120 * 16:,}" in patchimp("run", job, "--dry-run")
    assert not (tmp_path / "importance.zarr").exists()
    assert "within blocks of 1000" in patchimp("run", job)

    model = pi.Model(forest, inputs, transform="log1p", clip=(0, 40), train=train)
    groups = {"terrain": ["elevation", "slope"]}
    result = pi.permutation_importance(model, store, draws=3, within=1000, groups=groups)
    files = ["--csv", tmp_path / "table.csv", "--plot", tmp_path / "figure.pdf"]
    patchimp("show", tmp_path / "importance.zarr", "--metric", "rmse", "--ci", 0.95, *files)
    expected = pi.summary(result, metric="rmse", ci=0.95)
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "table.csv", index_col="feature"), expected, check_index_type=False
    )
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no skill")
@pytest.mark.parametrize("suffix", ["pt2", "onnx", "keras"])
def test_network_files(job, suffix):
    path = job.parent / f"net.{suffix}"
    if suffix == "keras":
        import keras

        net = keras.Sequential([keras.Input((5, 5, 3)), keras.layers.Conv2D(1, 5)])
        net.save(path)
    elif suffix == "pt2":
        import torch

        net = torch.nn.Conv2d(3, 1, 5)
        torch.export.save(torch.export.export(net, (torch.zeros(64, 3, 5, 5),)), path)
    else:
        import onnx

        graph = """<ir_version: 8, opset_import: ["": 13]> mean (float[n,3,5,5] x) => (float[n] y) {
            y = ReduceMean <axes = [1, 2, 3], keepdims = 0> (x) }"""
        onnx.save(onnx.parser.parse_model(graph), path)

        def net(x):
            return x.mean(axis=(1, 2, 3))

    job.write_text(job.read_text().replace("net.py:build", path.name))
    if suffix == "pt2":
        assert "trust = true" in patchimp("run", job, fails=True)
        job.write_text(job.read_text() + "trust = true")
    patchimp("run", job)
    expected = pi.importance(net, job.parent / "store.zarr")
    np.testing.assert_allclose(of(pi.open_result(job.parent / "out.zarr")), of(expected), atol=1e-5)


def test_a_pickle_is_not_opened_without_trust(job):
    class Payload:
        def __reduce__(self):
            return open, (str(job.parent / "ran"), "w")

    (job.parent / "model.pkl").write_bytes(pickle.dumps(Payload()))
    job.write_text(job.read_text().replace("net.py:build", "model.pkl"))
    assert "trust = true" in patchimp("run", job, fails=True)
    assert not (job.parent / "ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "[models",
            "[permutation]\ndrwas = 3\n[models",
            "permutation: Unknown key 'drwas'. Did you mean 'draws'?",
        ),
        (
            "[models",
            "[permutation]\ndraws = 2.5\n[models",
            "permutation.draws: Input should be a valid integer",
        ),
        ("[models", "[permutation]\nwithin = -1\n[models", "positive block size"),
        ("[models", "[permutation]\n[context]\n[models", "job of its own"),
        ('out = "out.zarr"', "", "out: This key is required"),
        ('"store.zarr"', "store.zarr", "is not TOML"),
        ("store.zarr", "stor.zarr", "stor.zarr"),
        ("net.py:build", "net.py:biuld", "Did you mean 'build'?"),
        ("net.py:build", "net.py", "'my_net.py:build'"),
        ("net.py:build", "absent.onnx", "There is no file"),
    ],
)
def test_faults_in_a_job_are_named(job, old, new, message):
    job.write_text(job.read_text().replace(old, new))
    assert message in patchimp("run", job, fails=True)


@pytest.mark.slow
def test_ctrl_c_leaves_a_run_that_resumes_on_local_workers(job):
    run = start("run", job, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: saved_answers(job.parent / "out.zarr"))
    run.send_signal(signal.SIGINT)
    printed = run.communicate()[1].strip()
    # From Python 3.14, the progress bar's lock is reported as leaked by a quick exit.
    ours = [line for line in printed.splitlines() if "warnings.warn(" not in line]
    assert [line for line in ours if "leaked semaphore" not in line] == [
        "Stopped. Run it again to resume."
    ]
    assert run.returncode == 130
    assert "has not finished" in patchimp("show", job.parent / "out.zarr", fails=True)
    (job.parent / "hurry").touch()
    assert start("run", job, "--workers", 2).communicate()[1] == ""
    assert_undisturbed(job)


@pytest.mark.slow
def test_a_disk_that_takes_no_more_leaves_a_run_that_resumes(job):
    resource = pytest.importorskip("resource")
    (job.parent / "hurry").touch()
    run = start(
        "run", job, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000,) * 2)
    )
    message = run.communicate()[1]
    assert message.startswith("Error: Cannot write")
    assert "the disk is full" in message
    patchimp("run", job)
    assert_undisturbed(job)


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGINT to send")
@pytest.mark.parametrize("where", [(), ("--workers", 1)], ids=["threads", "workers"])
def test_one_ctrl_c_stops_a_model_that_hangs(job, where):
    script, hung = job.parent / "net.py", job.parent / "hung"
    hang = f"""if os.path.exists(FOLDER + "/out.zarr/_run/manifest.json"):
            open({str(hung)!r}, "w").close()
            time.sleep(600)
        return 5"""
    script.write_text(script.read_text().replace("return 5", hang))
    process = start("run", job, *where)
    try:
        wait_until(hung.exists)
        process.send_signal(signal.SIGINT)
        assert "Run it again to resume" in process.communicate(timeout=90)[1]
        assert process.returncode == 130
    finally:
        process.kill()
