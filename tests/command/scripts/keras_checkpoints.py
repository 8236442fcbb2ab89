import shutil

import keras
import numpy as np

rng = np.random.default_rng(0)
x, y = rng.normal(size=(400, 8)).astype("float32"), rng.integers(0, 2, 400)
shutil.rmtree("runs", ignore_errors=True)
model = keras.Sequential([keras.Input([8]), keras.layers.Dense(2, activation="softmax")])
model.compile("sgd", "sparse_categorical_crossentropy")
model.save("model.keras")
callbacks = [
    keras.callbacks.ModelCheckpoint("runs/{epoch}.weights.h5", save_weights_only=True),
    keras.callbacks.CSVLogger("metrics.csv"),
    keras.callbacks.BackupAndRestore("runs/backup"),
]
model.fit(x, y, validation_split=0.2, epochs=5, callbacks=callbacks)
model.export("runs/export")
