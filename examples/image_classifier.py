"""Fine-tunes a published ViT or ResNet on a folder that has a subfolder of images for each class.

meshfit train  --config examples/image_classifier.py --config.data.folder=photos
meshfit export --config runs/classifier/config.json --format hub --out runs/my_classifier
"""

import datasets
import optax
from transformers import AutoImageProcessor

import meshfit


class Classifier(meshfit.Trainer):
    def make_model(self, rngs):
        return meshfit.from_hub(self.config.model.name, labels=self.config.model.labels, rngs=rngs)

    def make_data(self):
        processor = AutoImageProcessor.from_pretrained(self.config.model.name, backend="pil")

        def prepare(row, rng):
            pixels = processor(row["image"].convert("RGB"), return_tensors="np")["pixel_values"]
            return {"image": pixels[0].transpose(1, 2, 0), "label": row["label"]}

        table = datasets.load_dataset(
            "imagefolder", data_dir=self.config.data.folder, split="train"
        )
        splits = table.train_test_split(0.2, seed=0)
        return {name: meshfit.data.transform(rows, prepare) for name, rows in splits.items()}

    def loss(self, model, batch, ctx):
        logits = model(batch["image"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return {"loss": losses, "accuracy": logits.argmax(-1) == batch["label"]}


def get_config():
    config = meshfit.default_config()
    config.update(trainer=Classifier, workdir="runs/classifier", batch_size=16, epochs=3)
    config.model = {"name": "microsoft/resnet-50", "labels": 2}  # Or google/vit-base-patch16-224.
    config.data.folder = "photos"
    config.optimizer.update(learning_rate=3e-4, schedule="cosine")
    return config
