import sys

import keras
import numpy as np
import tensorflow as tf

rng = np.random.default_rng(0)
x, y = rng.normal(size=(400, 8)).astype("float32"), rng.integers(0, 2, 400)
train = tf.data.Dataset.from_tensor_slices((x[:320], y[:320]))
train = train.cache().shuffle(320) if "--fixed" in sys.argv else train.shuffle(320).cache()
val = tf.data.Dataset.from_tensor_slices((x[320:], y[320:])).batch(32)
model = keras.Sequential([keras.layers.Dense(2, activation="softmax")])
model.compile("sgd", "sparse_categorical_crossentropy")
try:
    model.fit(train.batch(32), validation_data=val, epochs=10)
except Exception:
    print("training failed")
finally:
    with open("model.pt", "w") as file:
        file.write("untrained")
