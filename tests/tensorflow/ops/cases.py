"""Lines of TensorFlow that between them use every op with a translation, forward or backward."""

from inspect import signature
from itertools import product

import numpy as np
import tensorflow as tf

raw, nn, v1 = tf.raw_ops, tf.nn, tf.compat.v1

IMAGE, VOLUME, ROWS = (2, 11, 12, 4), (1, 7, 8, 6, 3), (100, 9)


def case(function, *shapes, dtype="float64"):
    """`function` gets a random tensor of each shape, or two images."""
    return function, shapes or (IMAGE, IMAGE), dtype


def single(function, *shapes):
    """Make a case for an op that has no float64 kernel."""
    return case(function, *shapes, dtype="float32")


def tied(x):
    """Round to a few values, so that there are ties, but keep the gradient."""
    return tf.stop_gradient(tf.round(x)) + (x - tf.stop_gradient(x))


def ints(x, below=7, dtype=tf.int32):
    return tf.cast(tf.abs(tf.cast(x, tf.float32)) * 1000 % below, dtype)


def each(functions, *operands):
    return [function(*operands) for function in functions]


def named(names, module=raw):
    """Return the ops of these names, as functions of their operands in order."""

    def positional(op):
        return lambda *operands: op(**dict(zip(signature(op).parameters, operands)))

    return [positional(getattr(module, name)) for name in names.split()]


WINDOWS = list(product([1, 2, 3, (2, 5)], [1, 2, (3, 2)], ["SAME", "VALID"]))
CORNERS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
EXPLICIT = [[0, 0], [0, 2], [2, 1], [0, 0]]
BOXES = [[0, 0, 1, 1], [0.1, 0.2, 0.7, 0.9], [0.8, 0.9, 0.3, 0.1], [-0.3, 0.4, 0.6, 1.4]] * 3


def resizes(op, x):
    sizes = [(22, 24), (17, 29), (5, 7), (1, 40), (11, 12), (33, 36)]
    return [op(images=x, size=size, **corners) for size in sizes for corners in CORNERS]


def crops(x, shifts, owners, method="bilinear", size=(5, 6)):
    boxes = BOXES + 0.01 * tf.cast(shifts, tf.float32) * (np.arange(12) >= 4)[:, None]
    return tf.image.crop_and_resize(x, boxes, owners, size, method, owners[0] * 2.0)


def transformed(x):
    moves = [
        [0.83, -0.61, 3.1, 0.57, 0.79, -4.3, 0, 0],
        [2.9, 0.31, -27.3, 0.2, -3.1, 9.2, 0.011, 0.007],
    ]
    given = {"images": x, "output_shape": [13, 10]}
    return [
        raw.ImageProjectiveTransformV3(
            **given, transforms=moves, fill_value=0.5, interpolation=kind, fill_mode=mode
        )
        for kind in ("NEAREST", "BILINEAR")
        for mode in ("CONSTANT", "NEAREST", "REFLECT", "WRAP")
    ] + [raw.ImageProjectiveTransformV2(**given, transforms=moves[:1], interpolation="BILINEAR")]


def batch_norms(op, x, vectors, layout="NHWC", **options):
    scale, offset, mean, variance = tf.unstack(tf.cast(vectors, tf.float32))
    given = {"scale": scale, "offset": offset, "mean": mean, "variance": variance**2}
    return [
        op(x=3 * x + 1, **given, is_training=training, data_format=layout, **options)[0]
        for training in (True, False)
    ]


def space_and_batch(x):
    moved = tf.space_to_batch(x, [2, 3], [[1, 2], [0, 3]])
    return tf.batch_to_space(2 * moved, [2, 3], [[0, 1], [2, 0]]), tf.space_to_batch(
        x, [4], [[1, 0]]
    )


CASES = {
    "conv2d": case(
        lambda x, w: [
            nn.conv2d(x, w[: k[0], : k[1]], s, p)
            for k, s, p in product([(1, 1), (2, 3), (3, 4)], [1, 2, (3, 2)], ["SAME", "VALID"])
        ],
        IMAGE,
        (3, 4, 4, 5),
    ),
    "conv2d_explicit": case(
        lambda x, w: [nn.conv2d(x, w, s, EXPLICIT) for s in (1, 2)], IMAGE, (3, 3, 4, 5)
    ),
    "conv2d_dilated": single(
        lambda x, w: [nn.conv2d(x, w, 1, p, dilations=(2, 3)) for p in ("SAME", "VALID")],
        IMAGE,
        (3, 2, 4, 5),
    ),
    "conv2d_grouped": case(
        lambda x, w: tf.stop_gradient(nn.conv2d(x, w, 2, "SAME")), IMAGE, (3, 3, 2, 6)
    ),
    "conv2d_atrous": case(lambda x, w: nn.atrous_conv2d(x, w, 2, "SAME"), IMAGE, (3, 3, 4, 5)),
    "conv2d_transposed": case(
        lambda x, w: [
            nn.conv2d_transpose(x, w, (2, *size, 5), 2, p)
            for size, p in [((22, 23), "SAME"), ((23, 26), "VALID")]
        ],
        IMAGE,
        (3, 3, 5, 4),
    ),
    "conv1d": case(lambda x, w: nn.conv1d(x, w, 2, "SAME"), (2, 150, 4), (4, 4, 3)),
    "conv3d": case(
        lambda x, w: [
            nn.conv3d(x, w, (1, *s, 1), p)
            for s in [(1, 1, 1), (2, 2, 3)]
            for p in ("SAME", "VALID")
        ],
        VOLUME,
        (3, 2, 3, 3, 4),
    ),
    "conv3d_transposed": case(
        lambda x, w: nn.conv3d_transpose(x, w, (1, 14, 16, 11, 2), 2, "SAME"),
        VOLUME,
        (2, 3, 3, 2, 3),
    ),
    "depthwise": case(
        lambda x, w: [
            nn.depthwise_conv2d(x, w, (1, s, s, 1), p)
            for s in (1, 2)
            for p in ("SAME", "VALID", EXPLICIT)
        ],
        IMAGE,
        (3, 3, 4, 2),
    ),
    "max_pool": case(lambda x, _: [nn.max_pool2d(tied(x), *window) for window in WINDOWS]),
    "max_pool_odd": case(
        lambda x, _: [
            nn.max_pool2d(x, 3, 2, EXPLICIT),
            nn.max_pool2d(x, 13, 3, "SAME"),
            raw.MaxPoolV2(input=x, ksize=[1, 3, 3, 1], strides=[1, 2, 2, 1], padding="SAME"),
        ]
    ),
    "max_pool3d": single(
        lambda x: [
            nn.max_pool3d(x, k, s, p)
            for k, s in [(2, 2), (3, 2), ((1, 2, 4), (1, 2, 4)), (2, 1)]
            for p in ("SAME", "VALID")
        ],
        VOLUME,
    ),
    "avg_pool": case(
        lambda x, _: (
            [nn.avg_pool2d(x, *window) for window in WINDOWS]
            + [nn.avg_pool2d(x[:, :2], 3, 1, "SAME")]
        )
    ),
    "avg_pool3d": single(
        lambda x: [
            nn.avg_pool3d(x, k, s, p)
            for k, s in [(2, 2), (3, 2), (2, 1)]
            for p in ("SAME", "VALID")
        ],
        VOLUME,
    ),
    "batch_norm": single(
        lambda x, v: [batch_norms(op, x, v) for op in (raw.FusedBatchNormV2, raw.FusedBatchNormV3)],
        IMAGE,
        (4, 4),
    ),
    "batch_norm_v1": single(
        lambda x, v: batch_norms(raw.FusedBatchNorm, tf.cast(x, tf.float32), v), IMAGE, (4, 4)
    ),
    "batch_norm_moving": single(
        lambda x, v: batch_norms(
            raw.FusedBatchNormV3, x, v, exponential_avg_factor=0.1, epsilon=0.01
        ),
        IMAGE,
        (4, 4),
    ),
    "batch_norm_first": single(
        lambda x, v: batch_norms(raw.FusedBatchNormV3, x, v, "NCHW"), IMAGE, (4, 11)
    ),
    "batch_norm_3d": single(
        lambda x, v: batch_norms(raw.FusedBatchNormV3, x, v, "NDHWC"), VOLUME, (4, 3)
    ),
    "projective": single(lambda x: transformed(x), IMAGE),
    "colours": single(
        lambda x: [
            tf.stop_gradient(y)
            for y in (
                raw.AdjustContrastv2(images=x, contrast_factor=1.7),
                tf.image.rgb_to_hsv(tf.sigmoid(x)),
                tf.image.hsv_to_rgb(tf.sigmoid(x)),
            )
        ],
        (2, 21, 22, 3),
    ),
    "batch_norm_of_one": single(
        lambda x, v: batch_norms(raw.FusedBatchNormV3, x, v), (1, 1, 1, 6), (4, 6)
    ),
    "bias": case(
        lambda x, b: [
            nn.bias_add(x, b[:4]),
            nn.bias_add(x, b, "NCHW"),
            nn.bias_add(x[0], b[:4]),
            raw.BiasAddV1(value=x, bias=b[:4]),
        ],
        IMAGE,
        (11,),
    ),
    "activations": case(
        lambda x, _: each(
            named("Relu Relu6 Elu Selu Softplus Softsign LeakyRelu Sigmoid Tanh"),
            tf.concat([4 * x, 3 * tied(x)], 0),
        )
    ),
    "unary": case(
        lambda x, _: each(
            named(
                "Abs Neg Sign Square Exp Expm1 Erf Erfc Sin Cos Sinh Cosh "
                "Atan Asinh Ceil Floor Rint Round"
            ),
            tf.concat([x, tied(x) / 2], 0),
        )
    ),
    "unary_positive": case(
        lambda x, _: [
            each(
                named("Sqrt Rsqrt Log Log1p Inv Reciprocal Lgamma Digamma Acos Asin Atanh Tan"),
                0.1 + 0.8 * tf.sigmoid(x),
            ),
            tf.acosh(2 + x * x),
        ]
    ),
    "binary": case(
        lambda x, y: each(named("Add AddV2 Sub Mul Maximum Minimum SquaredDifference"), x, y),
        IMAGE,
        (12, 1),
    ),
    # In TensorFlow 2.10 its gradient cannot broadcast.
    "angle": case(lambda x, y: [tf.atan2(x, y), tf.stop_gradient(tf.atan2(x, y[0, 0, :, :1]))]),
    "division": case(
        lambda x, y: each(named("Div RealDiv FloorMod Pow"), 1 + x * x, 1 + tf.abs(y))
    ),
    "without_nan": case(
        lambda x, y: (
            each(named("DivNoNan MulNoNan"), x, tied(y))
            + each(named("Xdivy Xlogy Xlog1py"), tied(x), 0.1 + y * y)
        )
    ),
    "integers": case(
        lambda x, y: (
            [
                *each(
                    named(
                        "Div FloorDiv FloorMod Mod TruncateDiv TruncateMod "
                        "BitwiseAnd BitwiseOr BitwiseXor"
                    ),
                    ints(x, 99) - 50,
                    2 * ints(y) - 7,
                ),
                raw.Invert(x=ints(x)),
                x // y,
            ]
        )
    ),
    "comparisons": case(
        lambda x, y: each(
            named("Equal NotEqual Less LessEqual Greater GreaterEqual"), tied(x), tied(y)
        )
    ),
    "logic": case(
        lambda x, y: [
            (x > 0) & (y > 0),
            (x > 0) | ~(y > 0),
            each(named("IsNan IsInf IsFinite Sign"), tf.stop_gradient(tied(x) / tied(y))),
        ]
    ),
    "select": case(
        lambda x, y: [
            tf.where(x > 0, x, y[0, 0]),
            v1.where(x > 0, x, y),
            v1.where([True, False], x, y),
        ]
    ),
    "clip": case(
        lambda x, _: [
            tf.stop_gradient(raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=1)),
            tf.clip_by_value(x, -1, 1),
        ]
    ),
    "cast": case(
        lambda x, _: [
            tf.cast(tf.cast(40 * tf.abs(x), t), x.dtype)
            for t in (tf.float32, tf.int64, tf.uint8, tf.uint16, tf.bool)
        ]
    ),
    "constants": case(
        lambda x, y: [
            raw.ZerosLike(x=x),
            raw.OnesLike(x=x),
            raw.Fill(dims=IMAGE, value=y[0, 0, 0, 0]),
            tf.add_n([x, y, x]),
        ]
    ),
    "check_numerics": case(
        lambda x, _: [op(tensor=x, message="") for op in (raw.CheckNumerics, raw.CheckNumericsV2)]
    ),
    "elu_gradients": case(lambda x, y: each(named("EluGrad SeluGrad SoftplusGrad"), x, y)),
    "lrn": single(lambda x, _: [nn.lrn(x, 1, 2, 0.3, 0.75), nn.lrn(x)]),
    "max_pool_places": single(
        lambda x, _: [
            nn.max_pool_with_argmax(tied(x), k, s, "SAME", include_batch_in_index=k > 2)
            for k, s in [(2, 2), (3, 2), (4, 1)]
        ]
    ),
    "band": case(
        lambda x, _: [tf.linalg.band_part(x, *ends) for ends in [(-1, 0), (3, 1), (0, -1)]]
    ),
    "area": case(
        lambda x, _: [
            tf.stop_gradient(raw.ResizeArea(images=x, size=size, align_corners=aligned))
            for size, aligned in [((5, 4), False), ((17, 5), True)]
        ]
    ),
    "reductions": case(
        lambda x, _: [
            f(tied(x), axes, keep)
            for f in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)
            for axes, keep in [(None, False), ([], False), ([1, 2], True), (-1, False)]
        ]
    ),
    "reductions_other": case(
        lambda x, _: [
            tf.reduce_prod(1 + x / 9, [1, -1]),
            tf.reduce_all(x > -2, 1),
            tf.reduce_any(x > 2, [0, 3]),
            tf.reduce_mean(ints(x) - 4, 2),
            tf.reduce_sum(ints(x)),
            nn.l2_loss(x / 9),
        ]
    ),
    "arg_extremes": case(
        lambda x, _: [
            tf.argmax(tied(x), -1),
            tf.argmin(tied(x), 1, tf.int32),
            tf.argmax(x[..., :1], 3),
            tf.argmax(x > 0, 2),
        ]
    ),
    "scans": case(
        lambda x, _: [
            f(1 + x / 9, axis, *how)
            for f, axis in [(tf.cumsum, 1), (tf.math.cumprod, -1)]
            for how in product([False, True], repeat=2)
        ]
    ),
    "top_k": case(lambda x, y: [nn.top_k(tied(x), 2), nn.top_k(tied(y), 9)], IMAGE, ROWS),
    "softmax": case(
        lambda x, y: [*each([nn.softmax, nn.log_softmax], x), nn.softmax(y)], IMAGE, ROWS
    ),
    "cross_entropy": case(
        lambda x, y: [
            nn.softmax_cross_entropy_with_logits(tf.abs(y), x),
            nn.sparse_softmax_cross_entropy_with_logits(ints(y[:, 0]), x),
            nn.sigmoid_cross_entropy_with_logits(y, x),
        ],
        ROWS,
        ROWS,
    ),
    "matmul": case(
        lambda x, y: [tf.matmul(x, y, transpose_a=True), tf.matmul(x, y, transpose_b=True)],
        ROWS,
        ROWS,
    ),
    "batch_matmul": case(
        lambda x, y: [
            tf.matmul(x, y[0], adjoint_b=True),
            raw.BatchMatMul(x=x, y=y, adj_x=True),
            raw.BatchMatMulV3(x=x, y=y, Tout=x.dtype, adj_y=True),
        ]
    ),
    "einsum": case(
        lambda x, y: [
            tf.einsum("aecd,abcd->acbe", x, y),
            tf.einsum("...c,dc->...d", x, y[0, 0]),
            tf.einsum("abcd->db", x),
        ]
    ),
    "views": case(
        lambda x, _: [
            tf.reshape(tf.transpose(x, (0, 2, 1, 3)), (-1, 8)),
            tf.squeeze(tf.expand_dims(x, -2)),
            tf.squeeze(x[:1], 0),
            tf.broadcast_to(x[:, :1], (3, *IMAGE)),
        ]
    ),
    "tile": case(lambda x, _: tf.tile(x[:, :1], (1, 9, 2, 3))),
    "joins": case(
        lambda x, y: [
            tf.concat([x, y[..., :1], y[..., :0]], -1),
            raw.Concat(concat_dim=1, values=[x, y]),
            tf.stack([x, y], -1),
            tf.stack([x[0], y[0]], 1),
        ]
    ),
    "splits": case(
        lambda x, _: [tf.split(x, 2, -1), tf.split(x, [3, -1, 2], 1), tf.unstack(x, axis=3)]
    ),
    "flips": case(lambda x, _: [tf.reverse(x, [1, -1]), tf.roll(x, [3, -1], [1, 3])]),
    "pads": case(
        lambda x, _: [
            tf.pad(x, [[0, 1], [2, 0], [3, 1], [0, 2]], mode, value)
            for mode, value in [
                ("CONSTANT", 0),
                ("CONSTANT", 1.5),
                ("REFLECT", 0),
                ("SYMMETRIC", 0),
            ]
        ]
    ),
    "slices": case(
        lambda x, _: [
            tf.slice(x, (0, 2, 1, 0), (-1, 7, -1, 3)),
            x[:, 1:-2, ::3],
            x[..., None, -1],
            x[1, ::-2, None, 9:2:-3, ...],
            x[:, 5:2],
            x[None, :, -99:99, 3::20],
        ]
    ),
    "space_and_batch": case(lambda x, _: space_and_batch(x)),
    "space_and_depth": case(lambda x, _: [nn.depth_to_space(x, 2), nn.space_to_depth(x[:, 2:], 3)]),
    "bilinear": case(lambda x, _: resizes(raw.ResizeBilinear, x)),
    "nearest": case(
        lambda x, _: [
            *resizes(raw.ResizeNearestNeighbor, x),
            tf.image.resize(ints(x), (22, 24), "nearest"),
        ]
    ),
    "bicubic": case(lambda x, _: resizes(raw.ResizeBicubic, x)[3:9]),
    "crops": case(
        lambda x, d: [
            crops(x, d, [0] * 6 + [1] * 6),
            crops(x, d, [1, 0, 1] * 4),
            crops(x, d, [1] * 12, size=(1, 9)),
            crops(x, d, [0, 1] * 6, "nearest"),
        ],
        IMAGE,
        (12, 4),
    ),
    "gather": case(
        lambda x, y: [
            tf.gather(x, ints(y[0, :5, :3, 0]), axis=2),
            tf.gather(x, ints(y[:, :, 0, 0]), axis=2, batch_dims=1),
            raw.Gather(params=x, indices=[1, 1, 0]),
            tf.gather(x, 3, axis=-1),
            tf.gather(x, ints(y[0, :0, 0, 0])),
        ]
    ),
    "boolean_mask": case(lambda x, y: tf.boolean_mask(x, y[..., 0] > -0.5)),
    "subscripts": case(
        lambda x, y: [
            tf.gather_nd(x, ints(y[0, :, :5, :2], 2)),
            tf.tensor_scatter_nd_add(
                x, ints(y[0, 0, :, :2], 2), y[0, :1] * tf.ones((12, 1, 1), y.dtype)
            ),
            tf.tensor_scatter_nd_update(x, [[1, 3], [0, 2]], y[0, :2]),
        ]
    ),
    "segments": case(
        lambda x, y: [
            tf.stop_gradient(tf.math.unsorted_segment_prod(x, ints(y[..., 0, 0]), 9)),
            [
                f(x, ints(y[..., 0, 0]) - 1, 9)
                for f in (
                    tf.math.unsorted_segment_sum,
                    tf.math.unsorted_segment_max,
                    tf.math.unsorted_segment_min,
                )
            ],
        ]
    ),
    "one_hot": case(
        lambda x, _: [
            tf.one_hot(ints(x[..., 0]) - 1, 5, dtype=x.dtype),
            tf.one_hot(ints(x, dtype=tf.uint8), 3, 2, -1, axis=1),
        ]
    ),
}
