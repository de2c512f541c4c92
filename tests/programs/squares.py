"""A tiny TFDS dataset. Run as a script, with TensorFlow, it writes TFRecord files to a folder."""

import io
import sys

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image


def image(number):
    return (np.arange(48).reshape(4, 4, 3) + number).astype(np.uint8)


class Squares(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(4, 4, 3)),
            "number": np.int64,
            "name": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {
            "train": self._generate_examples(range(30)),
            "test": self._generate_examples(range(30, 35)),
        }

    def _generate_examples(self, numbers):
        for number in numbers:
            png = io.BytesIO()  # TFDS would encode an array with TensorFlow.
            Image.fromarray(image(number)).save(png, "png")
            yield number, {"image": png.getvalue(), "number": number, "name": f"square {number}"}


if __name__ == "__main__":
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
    Squares(data_dir=sys.argv[1], file_format="tfrecord").download_and_prepare(
        download_config=config
    )
