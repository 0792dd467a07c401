"""Trains the Object Detection API's Inception-ResNet-v2 detector, by its model_main_tf2.py.

    python examples/run.py faster-rcnn-tf --source models/research

It trains on generated pictures, from random weights. See docs/faster-rcnn.md for your own.
"""

import runpy
import sys
from functools import partial
from pathlib import Path

import flags
import numpy as np
import tensorflow as tf
from google.protobuf import json_format
from meter import Meter

CLASSES, OBJECTS = 3, 4
STRIDE = 16  # With 8, the "atrous" setting, the API cannot build its second stage in Keras.


def generate(path: Path, pictures: int) -> None:
    """Write pictures of noise with coloured boxes as TFRecords."""
    from object_detection.utils import dataset_util

    rng = np.random.default_rng(0)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for _ in range(pictures):
            pixels = rng.integers(0, 64, (480, 640, 3), np.uint8)
            classes, corners = rng.integers(0, CLASSES, OBJECTS), rng.uniform(0, 0.5, (OBJECTS, 2))
            boxes = np.hstack([corners, corners + rng.uniform(0.2, 0.5, corners.shape)])
            for kind, box in zip(classes, boxes):
                top, left, bottom, right = (box * np.tile(pixels.shape[:2], 2)).astype(int)
                pixels[top:bottom, left:right, kind] = 255
            fields = {
                "image/encoded": dataset_util.bytes_feature(tf.io.encode_jpeg(pixels).numpy()),
                "image/object/class/label": dataset_util.int64_list_feature(classes + 1),
            }
            for name, column in zip(("ymin", "xmin", "ymax", "xmax"), boxes.T):
                fields[f"image/object/bbox/{name}"] = dataset_util.float_list_feature(column)
            example = tf.train.Example(features=tf.train.Features(feature=fields))
            writer.write(example.SerializeToString())


def pipeline(records: Path, size: tuple[int, int], batch: int, regions: int) -> str:
    """Return the text of a pipeline.config for Faster R-CNN, with pictures of one size."""
    from object_detection.protos import pipeline_pb2

    weights = {
        "regularizer": {"l2_regularizer": {"weight": 0}},
        "initializer": {"truncated_normal_initializer": {"stddev": 0.01}},
    }
    anchors = {"scales": [0.25, 0.5, 1, 2], "aspect_ratios": [0.5, 1, 2]}
    anchors |= {"height_stride": STRIDE, "width_stride": STRIDE}
    model = {
        "num_classes": CLASSES,
        "image_resizer": {"fixed_shape_resizer": {"width": size[0], "height": size[1]}},
        "feature_extractor": {
            "type": "faster_rcnn_inception_resnet_v2_keras",
            "first_stage_features_stride": STRIDE,
        },
        "first_stage_anchor_generator": {"grid_anchor_generator": anchors},
        "first_stage_box_predictor_conv_hyperparams": weights,
        "first_stage_localization_loss_weight": 2,
        "initial_crop_size": 17,
        "maxpool_kernel_size": 1,
        "maxpool_stride": 1,
        "second_stage_batch_size": regions,
        "second_stage_box_predictor": {
            "mask_rcnn_box_predictor": {"fc_hyperparams": weights | {"op": "FC"}}
        },
        "second_stage_localization_loss_weight": 2,
    }
    rate = {"constant_learning_rate": {"learning_rate": 3e-4}}
    optimizer = {"momentum_optimizer": {"learning_rate": rate}, "use_moving_average": False}
    settings = {
        "model": {"faster_rcnn": model},
        "train_config": {
            "batch_size": batch,
            "optimizer": optimizer,
            "gradient_clipping_by_norm": 10,
        },
        "train_input_reader": {
            "shuffle": False,
            "num_readers": 1,
            "tf_record_input_reader": {"input_path": [str(records)]},
        },
    }
    return str(json_format.ParseDict(settings, pipeline_pb2.TrainEvalPipelineConfig()))


def main() -> None:
    parser = flags.parser_for(__doc__)
    flags.add_source(
        parser, "tensorflow/models/research", "object_detection/protos/pipeline_pb2.py"
    )
    parser.add_argument("--size", type=flags.size, default="800x600", help="after resizing")
    parser.add_argument("--batch", type=flags.count, default=4)
    parser.add_argument("--regions", type=flags.count, default=64, help="that train, per picture")
    parser.add_argument("--steps", type=flags.count, default=2)
    args = parser.parse_args()
    sys.path.insert(0, str(args.source))
    from object_detection import model_lib_v2

    # The API has no flag for this. It runs its steps by the hundred, in one call of a tf.function.
    model_lib_v2.train_loop = partial(model_lib_v2.train_loop, num_steps_per_iteration=args.steps)
    model_lib_v2.LOG_EVERY = 1
    with flags.output_folder(args.output, own_data=False) as output:
        generate(records := output / "train.record", args.batch)
        config = output / "pipeline.config"
        config.write_text(pipeline(records, args.size, args.batch, args.regions), "utf-8")
        sys.argv[1:] = [
            f"--pipeline_config_path={config}", f"--model_dir={output / 'trained'}",
            f"--num_train_steps={args.steps}", f"--checkpoint_every_n={args.steps}",
        ]  # fmt: skip
        tf.keras.utils.set_random_seed(0)
        meter = Meter()
        try:
            runpy.run_module("object_detection.model_main_tf2", run_name="__main__", alter_sys=True)
        except SystemExit as stop:  # Abseil ends every program so
            if stop.code:
                raise
        meter.lap(f"{args.steps} steps")
        meter.finish()


if __name__ == "__main__":
    main()
