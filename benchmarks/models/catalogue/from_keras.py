"""Keras 3 on TensorFlow: its applications, and networks of its 3D and recurrent layers."""

from ..architecture import Architecture, Objective
from ..objectives import CLASSES


def _classifying(shape_of):
    """`shape_of` gives the input's shape for a side. Keras takes the loss by its name."""

    def batch(side):
        import keras
        import numpy as np

        random, shape = np.random.default_rng(0), shape_of(side)
        inputs = random.standard_normal(shape, keras.config.floatx())
        return inputs, random.integers(0, CLASSES, shape[0])

    return Objective("cross-entropy", batch, "sparse_categorical_crossentropy")


def _with_head(inputs, features):
    import keras

    return keras.Model(inputs, keras.layers.Dense(CLASSES, "softmax")(features))


def _application(name, side, note="", *, tiny=64, **options):
    def network(side):
        import keras

        shape = (side, side, 3)
        body = getattr(keras.applications, name)(
            include_top=False, weights=None, input_shape=shape, pooling="avg", **options
        )
        return _with_head(body.input, body.output)

    objective = _classifying(lambda side: (2, side, side, 3))
    return Architecture(name, "classification", network, objective, side, tiny, note)


def _of_layers(name, task, side, tiny, note, shape_of, layers_of):
    def network(side):
        import keras

        x = inputs = keras.Input(shape_of(side)[1:])
        for layer in layers_of(keras.layers):
            x = layer(x)
        return _with_head(inputs, x)

    return Architecture(name, task, network, _classifying(shape_of), side, tiny, note)


def _volume_layers(layers):
    import keras

    # TensorFlow has no float64 kernels for 3D pools.
    pools = [layers.MaxPooling3D(2), layers.AveragePooling3D(3, 1, "same")]
    return [
        layers.Conv3D(16, 3, padding="same"),
        layers.BatchNormalization(),
        layers.ReLU(),
        *([layers.Conv3D(16, 2, 2)] if keras.config.floatx() == "float64" else pools),
        layers.ZeroPadding3D(1),
        layers.Conv3D(32, 3, 2, activation="elu"),
        layers.SpatialDropout3D(0.1),
        layers.UpSampling3D(2),
        layers.Conv3DTranspose(16, 3, 2, "same"),
        layers.GroupNormalization(4),
        layers.LeakyReLU(),
        layers.Cropping3D(1),
        layers.GlobalAveragePooling3D(),
    ]


def _video_layers(layers):
    return [
        layers.TimeDistributed(layers.Conv2D(8, 3, padding="same", activation="relu")),
        layers.ConvLSTM2D(8, 3, padding="same", return_sequences=True),
        layers.BatchNormalization(),
        layers.ConvLSTM2D(8, 3, 2, "same"),
        layers.GlobalAveragePooling2D(),
    ]


def _sequence_layers(layers):
    return [
        layers.Conv1D(32, 3, padding="causal"),
        layers.Bidirectional(layers.LSTM(32, return_sequences=True)),
        layers.GRU(32, return_sequences=True),
        layers.SimpleRNN(32),
    ]


_RAW = {"include_preprocessing": False}
ARCHITECTURES = [
    _application("ResNet50", 832),
    _application("ResNet50V2", 1024),
    _application("ResNet101", 800),
    _application("VGG16", 1152),
    _application("InceptionV3", 1248, tiny=96),
    _application("InceptionResNetV2", 1120, tiny=96),
    _application("Xception", 896, "separable convolutions", tiny=80),
    _application("DenseNet121", 768),
    _application("DenseNet169", 768),
    _application("NASNetMobile", 1376, "its graph alone takes 750 MiB"),
    _application("MobileNet", 1248),
    _application("MobileNetV2", 960),
    _application("MobileNetV3Small", 1920, "hard swish", **_RAW),
    _application("MobileNetV3Large", 1184, **_RAW),
    _application("EfficientNetB0", 832, "stochastic depth"),
    _application("EfficientNetB2", 736),
    _application("EfficientNetV2B0", 1120, **_RAW),
    _application("EfficientNetV2B2", 960, **_RAW),
    _application("EfficientNetV2S", 800, **_RAW),
    _application("ConvNeXtTiny", 704, "grouped convolutions under `jit_compile`", **_RAW),
    _of_layers(
        "Conv3D", "volumes", 176, 16, "with transposed ones, pools, dropout and group norm",
        lambda side: (1, side, side, side, 2), _volume_layers,
    ),
    _of_layers(
        "ConvLSTM2D", "video", 784, 24, "8 frames", lambda side: (1, 8, side, side, 3),
        _video_layers,
    ),
    _of_layers(
        "LSTM", "sequences", 45056, 128, "both ways, then `GRU` and `SimpleRNN`",
        lambda side: (side, 16, 8), _sequence_layers,
    ),
]  # fmt: skip
