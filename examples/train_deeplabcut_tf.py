"""Trains DeepLabCut 2's ResNet-50 in TensorFlow, by train_network, on whole frames.

    python examples/run.py deeplabcut-tf

It trains a generated project, from random weights. See docs/deeplabcut.md for your own.
"""

import os
import random
from pathlib import Path
from unittest import mock

os.environ["DLClight"] = "True"  # noqa: SIM112 (DeepLabCut's spelling, for a run without windows)

import deeplabcut
import flags
import imgaug
import numpy as np
import tensorflow.compat.v1 as tf
import tf_slim as slim
from deeplabcut.utils import auxfun_models
from deeplabcut.utils.auxiliaryfunctions import edit_config
from deeplabcut_project import generate_project
from meter import Meter
from tf_slim.nets import resnet_v1

# By default DeepLabCut rescales frames, crops some, and skips those above 1500 x 1500 pixels.
WHOLE_FRAMES = {
    "global_scale": 1.0,
    "scale_jitter_lo": 1.0,
    "scale_jitter_up": 1.0,
    "cropratio": 0.0,
    "max_input_size": 100_000,
}


def save_random_backbone(path: Path) -> str:
    """Stand in for ImageNet's weights. Small gains keep the activations near one."""
    with tf.Graph().as_default(), slim.arg_scope(resnet_v1.resnet_arg_scope()):
        tf.set_random_seed(0)
        resnet_v1.resnet_v1_50(tf.zeros([1, 64, 64, 3]), is_training=False)
        gains = {"50/conv1/BatchNorm/gamma": 0.01, "conv3/BatchNorm/gamma": 0.2}
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for name, gain in gains.items():
                session.run([v.assign(gain * v) for v in tf.global_variables(f".*{name}")])
            return tf.train.Saver().save(session, str(path), write_meta_graph=False)


def main() -> None:
    parser = flags.parser_for(__doc__)
    parser.add_argument("--size", type=flags.size, default="1984x1120", help="of the frames")
    parser.add_argument("--iterations", type=flags.count, default=1, help="it trains one more")
    args = parser.parse_args()
    with flags.output_folder(args.output, own_data=False) as output:
        weights = save_random_backbone(output.resolve() / "resnet_v1_50.ckpt")
        with mock.patch.object(auxfun_models, "check_for_weights", return_value=weights):
            config = generate_project(output, args.size, net_type="resnet_50")
        edit_config(deeplabcut.return_train_network_path(config)[0], WHOLE_FRAMES)
        random.seed(0)
        np.random.seed(0)
        imgaug.seed(0)
        tf.set_random_seed(0)
        meter = Meter()
        with mock.patch.object(tf, "reset_default_graph"):  # which would forget the seed
            deeplabcut.train_network(str(config), displayiters=1, maxiters=args.iterations)
        meter.lap(f"{args.iterations + 1} steps")
        meter.finish()


if __name__ == "__main__":
    main()
