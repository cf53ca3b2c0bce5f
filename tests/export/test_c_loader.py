"""Exports opened by the C++ loader that TF Serving uses, in a program without Python."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from tensorflow.core.protobuf import saved_model_pb2

import keras_kcm as kcm
from tests.export.models import IMAGES, export
from tests.export.test_views import viewed
from tests.helpers import six_views
from tests.robustness.models import linear

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="Linux with cc"),
]


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    program, wheel = tmp_path_factory.mktemp("c") / "c_loader", tf.sysconfig.get_lib()
    source = Path(__file__).with_name("c_loader.c")
    flags = [f"-I{tf.sysconfig.get_include()}", f"-L{wheel}", f"-Wl,-rpath,{wheel}"]
    libraries = ["-l:libtensorflow_cc.so.2", "-l:libtensorflow_framework.so.2"]
    subprocess.run(["cc", source, "-o", program, *flags, *libraries], check=True)

    def serve(folder, x, key):
        saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
        signature = saved.meta_graphs[0].signature_def["serving_default"]
        (given,), wanted = signature.inputs.values(), signature.outputs[key]
        command = [program, folder, given.name, wanted.name, *map(str, x.shape)]
        done = subprocess.run(command, input=x.tobytes(), capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr.decode()
        return np.frombuffer(done.stdout, tf.as_dtype(wanted.dtype).as_numpy_dtype)

    return serve


@pytest.mark.parametrize("format", ["tf_saved_model", "reusable"])
def test_views_are_served(serve, tmp_path, format):
    base = viewed()[0].base
    views = kcm.noise.Compose(kcm.noise.Flip(), kcm.noise.Shift(1))
    folder = export(kcm.KCM(base, views, inference_samples=6), tmp_path, format)
    answer = serve(folder, IMAGES, "output_0").reshape(7, 3)
    np.testing.assert_allclose(answer, six_views(base, IMAGES), atol=1e-5)


def test_the_vote_is_served(serve, tmp_path):
    model, x = kcm.KCM(linear([[1.0]]), 0.25), np.float32([[-0.3], [0.3], [np.nan]])
    folder = export(model, tmp_path, "vote", num_samples=20_000)
    assert list(serve(folder, x, "label")) == [0, 1, -1]
    # The radius of a linear classifier is its distance, less 3.1 standard errors for confidence.
    share = stats.norm.cdf(0.3 / 0.25)
    error = 0.25 * np.sqrt(share * (1 - share) / 20_000) / stats.norm.pdf(0.3 / 0.25)
    radius = 0.3 - 3.1 * error
    np.testing.assert_allclose(serve(folder, x, "radius"), [radius, radius, 0], atol=5 * error)
