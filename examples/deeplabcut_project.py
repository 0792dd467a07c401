"""Generates a small project for DeepLabCut 2 or 3."""

from pathlib import Path

import cv2
import deeplabcut
import numpy as np
import pandas as pd
from deeplabcut.utils.auxiliaryfunctions import edit_config

PARTS, FRAMES, SCORER = [f"part{number}" for number in range(14)], 3, "generated"


def generate_project(folder: Path, size: tuple[int, int], **options: object) -> Path:
    """Coloured dots as body parts: two frames to train on, and one to test on."""
    rng = np.random.default_rng(0)
    points = rng.uniform(0.2, 0.8, (FRAMES, len(PARTS), 2)) * size
    frames = rng.integers(0, 64, (FRAMES, size[1], size[0], 3), np.uint8)
    colours = rng.integers(64, 256, (len(PARTS), 3)).tolist()
    video = folder / "dots.avi"
    writer = cv2.VideoWriter(str(video), cv2.VideoWriter_fourcc(*"MJPG"), 30, size)
    for frame, centres in zip(frames, points):
        for centre, colour in zip(centres.round().astype(int).tolist(), colours):
            cv2.circle(frame, centre, 8, colour, cv2.FILLED)
        writer.write(frame)
    writer.release()

    config = Path(
        deeplabcut.create_new_project("dots", SCORER, [str(video)], folder, copy_videos=True)
    )
    edit_config(config, {"bodyparts": PARTS, "skeleton": [], "TrainingFraction": [0.67]})
    labelled = config.parent / "labeled-data" / video.stem
    rows = [("labeled-data", video.stem, f"img{number}.png") for number in range(FRAMES)]
    for (*_, name), frame in zip(rows, frames):
        cv2.imencode(".png", frame)[1].tofile(labelled / name)
    columns = pd.MultiIndex.from_product(
        [[SCORER], PARTS, ["x", "y"]], names=["scorer", "bodyparts", "coords"]
    )
    labels = pd.DataFrame(points.reshape(FRAMES, -1), pd.MultiIndex.from_tuples(rows), columns)
    labels.to_hdf(labelled / f"CollectedData_{SCORER}.h5", key="df_with_missing")
    deeplabcut.create_training_dataset(
        config, trainIndices=[[0, 1]], testIndices=[[2]], userfeedback=False, **options
    )
    return config
