import sys

import numpy as np
import transformers
from datasets import Dataset


def make_trainer(shifted, folder="out"):
    tokens = np.random.default_rng(0).integers(3, 200, (240, 17))
    labels = tokens[:, 1:] if shifted else tokens[:, :-1]
    data = Dataset.from_dict({"input_ids": tokens[:, :-1], "labels": labels})
    data = data.train_test_split(40, seed=0)
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=200, n_embd=8, n_layer=1, n_head=1)
    arguments = transformers.TrainingArguments(
        folder, eval_strategy="epoch", num_train_epochs=2, use_cpu=True, report_to=[]
    )
    model = transformers.GPT2LMHeadModel(config)
    return transformers.Trainer(
        model, arguments, train_dataset=data["train"], eval_dataset=data["test"]
    )


if __name__ == "__main__":
    trainer = make_trainer(shifted="--fixed" not in sys.argv)
    trainer.train()
    trainer.save_model(".")
